"""The host's part of a GPU program whose launches depend on sizes or on data. It is plain JSON.

    statement  ["let", name, formula]      ["if", formula, script, script]      ["while", formula, script]
               ["fail", k]                 ends the run with `refusals[k - 1]`
               ["reserve", buffer, bytes]  makes a buffer at least that long, and keeps what it holds
               ["launch", template, x, y, z, sizes...]
    formula    a number, a name, ["sum", offset, scale, formula, ...], ["read", type, buffer, position],
               or [operation, type, formulas...], whose type is NumPy's or "size" for exact integers

The caller names the inputs' open sizes `exchanged(0)` and on, and finds the outputs' after them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tilewright.runtime.gpu.program import Script

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    **{"mul": operator.mul, "min": min, "max": max},
    **{"div": lambda a, b: a // max(b, 1), "mod": lambda a, b: a % max(b, 1)},
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "exp", "log", "mod")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.minimum, "max": np.maximum, "round": np.rint, "pow": np.power, "cast": lambda x: x},
    "div": lambda a, b: a // b if a.dtype.kind in "iu" else a / b,
    "select": lambda condition, a, b: a if condition else b,
}


class ScriptHost(Protocol):
    def reserve(self, buffer: int, nbytes: int) -> None: ...

    def launch(self, template: int, x: int, y: int, z: int, *sizes: int) -> None: ...

    def read(self, dtype: str, buffer: int, position: int) -> Any: ...


def exchanged(position: int) -> str:
    return f"size{position}"


class Interpreter:
    def __init__(self, device: ScriptHost, sizes: list[int]) -> None:
        self.device, self.names = device, {exchanged(k): n for k, n in enumerate(sizes)}

    def run(self, script: Script) -> int:
        """0, or the number of a refusal."""
        for action, *parts in script:
            status = 0
            match action:
                case "let":
                    self.names[parts[0]] = int(self.value(parts[1]))
                case "if":
                    status = self.run(parts[1] if self.value(parts[0]) else parts[2])
                case "while":
                    while not status and self.value(parts[0]):
                        status = self.run(parts[1])
                case "fail":
                    status = parts[0]
                case "reserve":
                    self.device.reserve(*map(self.value, parts))
                case "launch":
                    self.device.launch(*map(self.value, parts))
            if status:
                return status
        return 0

    def value(self, formula: Any) -> Any:
        if not isinstance(formula, list):
            return self.names[formula] if isinstance(formula, str) else formula
        name, kind, *parts = formula
        if name == "sum":
            return kind + sum(scale * self.value(part) for scale, part in zip(parts[::2], parts[1::2]))
        values = map(self.value, parts)
        if kind == "size":
            return functools.reduce(_ON_SIZES[name], values)
        if name == "read":
            return self.device.read(kind, *values)
        with np.errstate(all="ignore"):
            return _as_type(OPERATIONS[name](*map(_number, values)), kind)


def _number(value: Any) -> Any:
    """A size wraps when it meets the machine's arithmetic."""
    return np.uint64(value % 2**64).astype(np.int64) if type(value) is int else np.asarray(value)[()]


def _as_type(value: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind in "iu" and value.dtype.kind not in "iub":
        limits = np.iinfo(dtype)
        return np.dtype(dtype).type(
            0 if value != value else int(min(max(float(value), limits.min), limits.max))
        )
    return value.astype(dtype)
