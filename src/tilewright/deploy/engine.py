"""What one kind of device adds to the common C runtime. `native/engine.h` is the other half."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime import TensorSpec

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "metal": 8, "rocm": 10}  # DLPack's


@dataclass(frozen=True, eq=False)
class Engine:
    device: str  # one of DEVICE_TYPES
    inputs: tuple[TensorSpec, ...]  # the program's, so the last may be RUN_NUMBER
    outputs: tuple[TensorSpec, ...]
    source: str  # C99 with only static definitions: tables, and the three functions of an engine
    weights: tuple[NDArray[np.uint8], ...]  # `tw_load_weights` takes an index into these
    objects: tuple[bytes, ...] = ()  # whose symbols are hidden, and start with the model's name
    libraries: tuple[str, ...] = ()  # of the system, as for -l, beyond the C library, libm and threads
    files: Mapping[str, bytes] = field(default_factory=dict)  # more for the folder, by relative path


def shipped(path: str) -> str:
    """The text of a file in this package."""
    return resources.files("tilewright.deploy").joinpath(path).read_text(encoding="utf-8")


def c_string(text: str) -> str:
    """A literal for any text. A question mark is escaped because two of them can start a trigraph."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def c_array(kind: str, name: str, items: Iterable[object]) -> str:
    """A constant array. It ends with an element of zeros, since C has no empty ones."""
    listed = [str(item) for item in items]
    zero = "{0}" if kind.startswith(("tw_", "struct ")) and not kind.endswith("*") else "0"
    return f"static {kind} const {name}[] = {{{', '.join([*listed, zero])}}};\n"
