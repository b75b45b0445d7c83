"""ONNX Runtime's exceptions. What a session raises is one of these, and one of Tilewright's errors too."""

import functools
import sys
from typing import Any

from tilewright.errors import Error, InputError, ModelError, UnsupportedError


class DeviceReset(Exception): ...


class EngineError(Exception): ...


class EPFail(Exception): ...


class Fail(Exception): ...


class InvalidArgument(Exception): ...


class InvalidGraph(Exception): ...


class InvalidProtobuf(Exception): ...


class ModelLoadCanceled(Exception): ...


class ModelLoaded(Exception): ...


class ModelRequiresCompilation(Exception): ...


class NoModel(Exception): ...


class NoSuchFile(Exception): ...


class NotFound(Exception): ...


class NotImplemented(Exception): ...


class RuntimeException(Exception): ...


_USUAL = {
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
    Error: Fail,
}


def as_also(error: Error, kind: type[Exception] | None = None) -> Exception:
    """The error as what ONNX Runtime would raise too, by its very class if that package is imported."""
    if hasattr(error, "_both") and not kind:
        return error
    own, *others = getattr(error, "_both", [type(error)])
    others.append(kind or next(theirs for ours, theirs in _USUAL.items() if isinstance(error, ours)))
    return _joint_error((own, *others), str(error)).with_traceback(error.__traceback__)


def _joint_error(kinds: tuple[Any, ...], message: str) -> Exception:
    real = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    twins = [getattr(real, kind.__name__, kind) for kind in kinds if kind.__module__ == __name__]
    return _joint_class(kinds, tuple(twins))(message)


@functools.cache
def _joint_class(kinds: tuple[Any, ...], twins: tuple[Any, ...]) -> type[Exception]:
    members = {
        "_both": kinds,
        "__module__": __name__,
        "__reduce__": lambda x: (_joint_error, (kinds, str(x))),
    }
    return type(kinds[1].__name__, tuple(dict.fromkeys((*kinds, *twins))), members)


def __getattr__(name: str) -> object:
    """The extension module has the classes and functions of the package too."""
    package = sys.modules["tilewright.compat.onnxruntime"]
    if name not in getattr(package, "__all__", ()):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(package, name)
