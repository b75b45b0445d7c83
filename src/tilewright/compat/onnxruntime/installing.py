"""Makes `import onnxruntime` give our sessions, in a library whose import cannot be changed."""

import importlib
import multiprocessing.spawn
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from tilewright.compat.onnxruntime.real import REAL
from tilewright.errors import UnsupportedError, install_command

_NAME = "onnxruntime"
_COLLECTION = "capi.onnxruntime_inference_collection"
_NATIVE = "capi.onnxruntime_pybind11_state", "capi._pybind_state"
_REPLACED = (
    *(
        "InferenceSession",
        "SessionOptions",
        "RunOptions",
        "IOBinding",
        "OrtValue",
        "NodeArg",
        "ModelMetadata",
    ),
    *("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "get_available_providers", "get_device"),
)


def install(fallback: bool = False) -> None:
    """From now on, ONNX Runtime's sessions are Tilewright's, whether or not that package is there.

    Call it before importing a library that uses ONNX Runtime. With `fallback`, a model that Tilewright
    refuses goes whole to the real package, with a warning.
    """
    ours = sys.modules[__package__]
    try:
        package: ModuleType | None = importlib.import_module(_NAME)
    except ImportError:
        package = None
    is_installed = getattr(package, "InferenceSession", None) is ours.InferenceSession
    if fallback and not (REAL.names if is_installed else package):
        raise UnsupportedError(
            f"a fallback needs ONNX Runtime itself. Install it with {install_command('peers')}."
        )
    if package is None:
        _stand_in(ours)
    elif not is_installed:
        REAL.names = SimpleNamespace(**vars(package))
        vars(package).update({name: getattr(ours, name) for name in _REPLACED})
        vars(sys.modules[f"{_NAME}.{_COLLECTION}"])["InferenceSession"] = ours.InferenceSession
        for name in _NATIVE:
            vars(sys.modules[f"{_NAME}.{name}"])["SessionOptions"] = ours.SessionOptions
    REAL.takes_refusals = fallback
    if not is_installed:
        _reach_spawned_processes()


def _reach_spawned_processes() -> None:
    """Such a process unpickles its preparation before it imports anything of the program's."""
    usual = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: {**usual(name), __name__: _InChild()}


class _InChild:
    def __reduce__(self) -> tuple[object, ...]:
        return install, (REAL.takes_refusals,)


def _stand_in(ours: ModuleType) -> None:
    names = {name: getattr(ours, name) for name in (*ours.__all__, "__version__")}
    state = ours.capi.onnxruntime_pybind11_state
    _add_module(_NAME, names, is_package=True)
    _add_module(f"{_NAME}.capi", {}, is_package=True)
    errors = {
        name: x for name, x in vars(state).items() if isinstance(x, type) and x.__module__ == state.__name__
    }
    for name in (*_NATIVE, _COLLECTION):
        _add_module(f"{_NAME}.{name}", names | errors | {"Session": ours.InferenceSession})
    sys.meta_path.append(_Metadata(ours.__version__))


def _add_module(name: str, members: dict[str, Any], is_package: bool = False) -> None:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=is_package))
    vars(module).update(members)
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


class _Metadata:
    """Libraries ask `importlib.metadata` whether the package is there, and for its version."""

    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {version}\n"

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        from importlib.metadata import Distribution  # which whoever asks has imported

        texts = {"METADATA": self._text, "top_level.txt": _NAME}
        members = {"read_text": staticmethod(texts.get), "locate_file": staticmethod(str)}
        return (
            [type("StandIn", (Distribution,), members)()]
            if getattr(context, "name", None) in (None, _NAME)
            else []
        )
