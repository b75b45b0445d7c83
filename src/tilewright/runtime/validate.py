"""Whether a program from a file is well formed. That it describes its code is taken on trust."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import limits
from tilewright.runtime.gpu.program import GpuProgram
from tilewright.runtime.program import Program

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def check_program(program: Program | GpuProgram) -> None:
    """Raises ValueError or TypeError."""
    if wrong := _wrong_field(program):
        raise ValueError(f"its {wrong} cannot be")
    for spec in (*program.inputs, *program.outputs):
        if (dtype := np.dtype(spec.dtype)).name != spec.dtype or dtype.hasobject or not dtype.itemsize:
            raise ValueError(f"no tensor is of type {spec.dtype}")
    if isinstance(program, Program):
        if not program.threads or program.blocks > limits.NODES:
            raise ValueError("its threads or blocks cannot be")
        return
    kernels, buffers = len(program.kernels), len(program.least_bytes)
    used = [*(n for x in program.launches for n in x.buffers), *(n for n, _ in program.failures)]
    if any(x.kernel >= kernels for x in program.launches) or any(n >= buffers for n in used):
        raise ValueError("it uses a kernel or a buffer that it lacks")
    if any(start + length > program.constants.size for start, length in program.constant_spans):
        raise ValueError("it uses constants that it lacks")


def _wrong_field(record: Any) -> str | None:
    hints = _hints(type(record)).items()
    return next((name for name, hint in hints if not _conforms(getattr(record, name), hint)), None)


def _conforms(value: Any, hint: Any) -> bool:
    """Whatever is an int is a count or a size."""
    if hint is int:
        return type(value) is int and 0 <= value < 2**63
    if hint in (str, bool, types.NoneType):
        return type(value) is hint
    if dataclasses.is_dataclass(hint):
        return not _wrong_field(value)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if origin is tuple and type(value) is tuple:
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(_conforms, value, parts))
    return origin not in (tuple, list) or type(value) is origin
