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


def as_also(error: Any, *kinds: type[Exception]) -> Any:
    """One of our errors as those kinds too, or else as what ONNX Runtime usually raises in its place.

    If that package is imported, the result is also of its very classes.
    """
    so_far = getattr(error, "_kinds", (type(error),))
    if len(so_far) == 1 and not kinds:
        kinds = (next(theirs for ours, theirs in _USUAL.items() if isinstance(error, ours)),)
    return _joint_error((*so_far, *kinds), str(error)).with_traceback(error.__traceback__)


def _joint_error(kinds: tuple[Any, ...], message: str) -> Exception:
    real = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    twins = [getattr(real, kind.__name__, kind) for kind in kinds if kind.__module__ == __name__]
    return _joint_class(kinds, tuple(twins))(message)


@functools.cache
def _joint_class(kinds: tuple[Any, ...], twins: tuple[Any, ...]) -> type[Exception]:
    members = {
        "_kinds": kinds,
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
