"""Load and run compiled programs. Imports no compiler.

In: a `Program` (native objects, constants and a memory plan), a `GpuProgram`, or the `.tw` file of one.
Out: a `Model`, which turns named arrays into named arrays.
A `Model` is a face over an `Engine`, which `program.engine()` makes. Below that are `Executable`, on raw
pointers, and `GpuExecutable`, for single kernels and the tuner.
"""

import sys

from tilewright.errors import UnsupportedError

if sys.platform == "win32":  # before the imports, which need POSIX
    raise UnsupportedError(
        "Tilewright's Python package runs on Linux and macOS. On Windows, use WSL. "
        "From there, `tilewright export --platform windows-x86_64` builds a library for Windows itself."
    )

from tilewright.runtime.cpu import Executable
from tilewright.runtime.files import write_atomically
from tilewright.runtime.host import available_threads, default_threads
from tilewright.runtime.memory import allocate
from tilewright.runtime.model import AnyProgram, Engine, Model, engine_of, load
from tilewright.runtime.program import ENTRY, Program, TensorSpec
from tilewright.runtime.twfile import read_program, write_program

__all__ = [
    "ENTRY",
    "AnyProgram",
    "Engine",
    "Executable",
    "Model",
    "Program",
    "TensorSpec",
    "allocate",
    "available_threads",
    "default_threads",
    "engine_of",
    "load",
    "read_program",
    "write_atomically",
    "write_program",
]
