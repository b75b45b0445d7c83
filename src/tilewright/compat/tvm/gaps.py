"""Errors and warnings for what TVM has and this package lacks, and modules under TVM's dotted names."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from tilewright.errors import UnsupportedError, warn

_PACKAGE = __name__.rpartition(".")[0]


class Absent(UnsupportedError, AttributeError):
    """Also an AttributeError, since scripts that span TVM versions probe with `hasattr`."""


def absent(owner: str, name: str, advice: str) -> NoReturn:
    raise Absent(f"{owner}.{name} is not supported. {advice}")


def lacking(module: str, advice: str, special: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """A module's `__getattr__`, which refuses every name that the module does not define."""
    owner = "tvm" + module.removeprefix(_PACKAGE)
    return lambda name: absent(owner, name, (special or {}).get(name, advice))


def stand_in(name: str, advice: str) -> ModuleType:
    """A module that is refused only when it is used, because scripts often import more than they need."""

    def refuse(attribute: str) -> NoReturn:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        raise UnsupportedError(f"tvm.{name} is not supported. {advice}")

    return module_of(name, __getattr__=refuse, __path__=[])


def module_of(name: str, **members: object) -> ModuleType:
    """One of TVM's modules that is too small to have a file here."""
    module = ModuleType(f"{_PACKAGE}.{name}")
    vars(module).update(members)
    return also_at(name, module)


def also_at(name: str, module: ModuleType) -> ModuleType:
    """Let `import` find a module under another of TVM's dotted names."""
    sys.modules[f"{_PACKAGE}.{name}"] = module
    return module


def warn_unused(call: str, options: Mapping[str, object], reason: str) -> None:
    if names := [name for name, value in options.items() if value is not None]:
        warn(f"{call} does not use {', '.join(names)}: {reason}")
