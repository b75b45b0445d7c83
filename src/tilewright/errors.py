"""Every error that Tilewright raises on purpose. A message names the cause and the way out."""

import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

REQUIREMENTS = {  # as in pyproject.toml
    "cluster": ("cryptography>=42", "distributed>=2025.4"),
    "cuda12": ("cuda-bindings>=12.8,<13", "nvidia-cuda-nvrtc-cu12>=12.8"),
    "cuda13": ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14"),
    "export": ("ziglang>=0.14",),
    "hub": ("huggingface-hub>=0.24",),
    "llm": ("gguf>=0.17", "huggingface-hub>=0.24", "tokenizers>=0.21,<1"),
    "metal": ("pyobjc-framework-Metal>=10",),
    "opencl": ("pyopencl>=2024.3",),
    "peers": ("onnxruntime>=1.20", "openvino>=2025.1", "threadpoolctl>=3"),
    "torch": ("torch>=2.13",),
    "webgpu": ("wgpu>=0.33",),
}


class Error(Exception):
    """The base of all Tilewright errors."""

    def __str__(self) -> str:
        """A path that is not UTF-8 holds surrogates, which could not be printed or logged."""
        return super().__str__().encode(errors="backslashreplace").decode()


class UnsupportedError(Error):
    """Valid input that Tilewright cannot compile yet."""


class OpenInputsError(UnsupportedError):
    """A model that compiles once the `values` of some inputs are known, or the `shapes` of some.

    With `only_ranks`, it is enough to know how many axes those shapes have.
    """

    def __init__(
        self,
        message: str,
        values: tuple[str, ...] = (),
        shapes: tuple[str, ...] = (),
        only_ranks: bool = False,
    ) -> None:
        super().__init__(message)
        self.values, self.shapes, self.only_ranks = values, shapes, only_ranks

    def saying(self, message: str) -> "OpenInputsError":
        """The same need, with no traceback."""
        return OpenInputsError(message, self.values, self.shapes, self.only_ranks)

    def advising(self, verb: str) -> "OpenInputsError":
        """The same error, with the arguments that a caller must give."""
        wanted = {"input_values": self.values, "input_shapes": self.shapes}
        options = [f"{option} for {', '.join(map(repr, names))}" for option, names in wanted.items() if names]
        return self.saying(f"{self}\n  To {verb} this model, give {' and '.join(options)}.")


class ModelError(Error):
    """An ONNX or `.tw` file that is missing, damaged or not a valid model."""


class InputError(Error):
    """A wrong argument: an input's name, shape, type or value, or an option."""


class TargetError(Error):
    """An unknown target, or code that this machine cannot run."""


class ExpressionError(Error):
    """A tensor expression that has no meaning."""


class ScheduleError(Error):
    """A schedule primitive that would change the result or cannot be lowered."""


class TuningError(Error):
    """Tuning could not measure anything, or its records cannot be read or written."""


def printable(text: object) -> str:
    """A name from a file, fit for a message: it cannot start a line, or steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def plural(n: int, noun: str) -> str:
    """A count and its noun, as in "1 thread" or "1,024 threads"."""
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def install_command(extra: str) -> str:
    """Names an extra's packages and never the extra, since `tilewright` is not ours in the package index."""
    return shlex.join(["pip", "install", *REQUIREMENTS[extra]])


_recorded: ContextVar[list[str] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Also list what this thread warns of."""
    messages: list[str] = []
    token = _recorded.set(messages)
    try:
        yield messages
    finally:
        _recorded.reset(token)


def warn(message: str) -> None:
    """Warn at the user's own line, however deep inside Tilewright this is called."""
    if (messages := _recorded.get()) is not None:
        messages.append(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tilewright.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
