"""Errors and warnings for what TVM has and this package lacks, and modules under TVM's dotted names."""

import sys
from collections.abc import Callable, Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from tilewright import UnsupportedError
from tilewright.compat.tvm.native import warn

_PACKAGE = __name__.rpartition(".")[0]
_MANUAL = "docs/tvm.md lists what is covered, and the native way to do the rest."
MODELS = "Import the model from ONNX or PyTorch, or give it to tw.compile."


class Absent(UnsupportedError, AttributeError):
    """Also an AttributeError, since scripts that span TVM versions probe with `hasattr`."""


def absent(owner: str, name: str, advice: str) -> NoReturn:
    raise Absent(f"{owner}.{name} is not supported. {advice}")


def lacking(
    module: str, advice: str = _MANUAL, special: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A module's `__getattr__`, which refuses every name that the module does not define.

    Its `__path__` makes it a package, so that importing such a name reaches `_Importer`.
    """
    owner = "tvm" + module.removeprefix(_PACKAGE)
    return lambda name: [] if name == "__path__" else absent(owner, name, (special or {}).get(name, advice))


def module_of(name: str, advice: str = _MANUAL, /, **members: object) -> ModuleType:
    """One of TVM's modules that is too small to have a file here."""
    module = ModuleType(f"{_PACKAGE}.{name}")
    vars(module).update(members, __getattr__=lacking(module.__name__, advice))
    return module


class _StandIn(ModuleType):
    """What is lacking is refused only when it is used, because scripts often import more than they need."""

    def __init__(self, name: str, refusal: str) -> None:
        super().__init__(name)
        self.__path__, self._refusal = [], refusal

    def __call__(self, *args: object, **options: object) -> NoReturn:
        raise Absent(self._refusal)

    __getattr__ = __call__


class _Importer(Loader):
    """Imports a dotted name that has no file: as its parent's attribute, or else as a stand-in."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{_PACKAGE}."):
            return None
        parent, _, child = name.rpartition(".")
        try:
            found = getattr(sys.modules[parent], child)
        except Absent as refusal:
            found = _StandIn(name, str(refusal))
        return ModuleSpec(name, self, loader_state=found) if isinstance(found, ModuleType) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = module.__spec__.loader_state


sys.meta_path.append(_Importer())


def warn_unused(call: str, options: Mapping[str, object], reason: str) -> None:
    if names := [name for name, value in options.items() if value is not None]:
        warn(f"{call} does not use {', '.join(names)}: {reason}")


def settings(*names: str, **attributes: object) -> dict[str, Callable[..., object]]:
    """TVM's classes that set up a search. Scripts make them, and whatever is then given one warns of it."""
    return dict.fromkeys(names, lambda *args, **options: SimpleNamespace(**attributes))
