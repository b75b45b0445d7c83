"""LLVM text for one function, optimised as it is made.

LLVM runs almost no passes on our code, which keeps compiling quick. So the builder does common
subexpression elimination, by value numbering, and loop-invariant code motion: each pure instruction is
made once, in the outermost scope that has its operands.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.ir.expr import FP16_TYPES, LOW_BIT_TYPES, itemsize

_FLOATS = {"float32": "float", "float64": "double"}
_SUFFIXES = {"float32": "f32", "float64": "f64", "ptr": "p0"}


@cache
def type_name(dtype: str, lanes: int = 0) -> str:
    """`lanes` is 0 for a scalar."""
    if dtype in ("bool", "ptr"):
        scalar = "i1" if dtype == "bool" else dtype
    else:
        scalar = _FLOATS.get(dtype) or f"i{8 * itemsize(dtype)}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


def type_suffix(dtype: str, lanes: int = 0) -> str:
    """A type as it is spelt in an intrinsic's name."""
    scalar = _SUFFIXES.get(dtype) or type_name(dtype)
    return f"v{lanes}{scalar}" if lanes else scalar


class LlvmValue(NamedTuple):
    name: str
    dtype: str
    lanes: int = 0
    depth: int = 0  # of the scope that defines it

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"


def literal(number: float, dtype: str) -> LlvmValue:
    if dtype == "int64" and -(2**63) <= number < 2**63:  # by far the commonest
        return LlvmValue(str(int(number)), dtype)
    if dtype in _FLOATS:
        return LlvmValue("0x" + struct.pack(">d", number).hex().upper(), dtype)
    if dtype == "bool":
        return LlvmValue("true" if number else "false", dtype)
    if dtype in FP16_TYPES or dtype in LOW_BIT_TYPES:  # held as their bits
        number = np.array(number, dtype).view(f"i{itemsize(dtype)}").item()
    half = 1 << (8 * itemsize(dtype) - 1)
    return LlvmValue(str((int(number) + half) % (2 * half) - half), dtype)


@dataclass
class LlvmModule:
    """What the functions of one object share."""

    features: Collection[str] = ()  # the instruction sets of the CPU that it is for
    declarations: dict[str, None] = field(default_factory=dict)
    instructions: set[str] = field(default_factory=set)
    functions: list[str] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *self.functions, ""])


@dataclass
class _BlockScope:
    lines: list[str] = field(default_factory=list)
    values: dict[tuple[str, int], LlvmValue] = field(default_factory=dict)


class Builder:
    def __init__(self, module: LlvmModule) -> None:
        self.module = module
        self._scopes = [_BlockScope()]
        self._allocas: list[str] = []

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def pure(self, text: str, dtype: str, lanes: int, *operands: LlvmValue) -> LlvmValue:
        """An instruction that is safe to run early, and whose result depends on its operands alone."""
        return self._numbered(text, dtype, lanes, max([0, *[v.depth for v in operands]]), 0)

    def read(self, text: str, dtype: str, lanes: int, version: int) -> LlvmValue:
        """A load, which stays where it is. It is reused until its buffer's `version` moves on."""
        return self._numbered(text, dtype, lanes, self.depth, version)

    def do(self, *lines: str) -> None:
        self._scopes[-1].lines.extend(lines)

    def do_first(self, line: str) -> None:
        """Once, ahead of all the loops and branches that are open."""
        self._scopes[0].lines.append(line)

    def alloca(self, dtype: str, count: int) -> LlvmValue:
        name = self.fresh()
        self._allocas.append(f"{name} = alloca [{max(count, 1)} x {type_name(dtype)}], align 64")
        return LlvmValue(name, "ptr")

    def call(self, function: str, dtype: str, lanes: int, *arguments: LlvmValue) -> LlvmValue:
        """A call of a pure function."""
        result = type_name(dtype, lanes)
        self.declare(result, function, *(a.type for a in arguments))
        text = f"call {result} @{function}({', '.join(map(str, arguments))})"
        return self.pure(text, dtype, lanes, *arguments)

    def declare(self, result: str, function: str, *parameters: str) -> None:
        self.module.declarations[f"declare {result} @{function}({', '.join(parameters)})"] = None

    def splat(self, value: LlvmValue, lanes: int) -> LlvmValue:
        if value.lanes or not lanes:
            return value
        vector = type_name(value.dtype, lanes)
        one = self.pure(f"insertelement {vector} poison, {value}, i64 0", value.dtype, lanes, value)
        text = f"shufflevector {one}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(text, value.dtype, lanes, one)

    def widen(self, value: LlvmValue, fill: str = "zeroinitializer") -> LlvmValue:
        """With a power of two of lanes. At others, LLVM can abort on masked accesses and conversions."""
        return self.resize(value, 1 << (value.lanes - 1).bit_length(), fill)

    def resize(self, value: LlvmValue, lanes: int, fill: str = "poison") -> LlvmValue:
        """A vector's first lanes, followed by `fill` if it has too few."""
        if value.lanes in (0, lanes):
            return value
        picks = ", ".join(f"i32 {min(lane, value.lanes)}" for lane in range(lanes))
        text = f"shufflevector {value}, {value.type} {fill}, <{lanes} x i32> <{picks}>"
        return self.pure(text, value.dtype, lanes, value)

    def fresh(self) -> str:
        return f"%v{next(self.module.numbers)}"

    @contextmanager
    def loop(self, begin: LlvmValue, end: LlvmValue) -> Iterator[LlvmValue]:
        at = self.fresh()
        label = at[1:]
        entered = self.pure(f"icmp slt {begin}, {end.name}", "bool", 0, begin, end)
        with self._scope() as body:
            yield LlvmValue(at, "int64", 0, self.depth)
        self.do(
            f"br label %{label}.start",
            f"{label}.start:",
            f"br {entered}, label %{label}.body, label %{label}.end",
            f"{label}.body:",
            f"{at} = phi i64 [{begin.name}, %{label}.start], [{at}.next, %{label}.step]",
            *body,
            f"br label %{label}.step",
            f"{label}.step:",
            f"{at}.next = add nsw i64 {at}, 1",
            f"{at}.more = icmp ne i64 {at}.next, {end.name}",
            f"br i1 {at}.more, label %{label}.body, label %{label}.end",
            f"{label}.end:",
        )

    def repeat(self, condition: Callable[[], LlvmValue], body: Callable[[], None]) -> None:
        label = self.fresh()[1:]
        with self._scope() as lines:
            self.do(f"br {condition()}, label %{label}.body, label %{label}.end", f"{label}.body:")
            body()
        self.do(f"br label %{label}.test", f"{label}.test:", *lines)
        self.do(f"br label %{label}.test", f"{label}.end:")

    def branch(
        self, condition: LlvmValue, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        if condition.name in ("true", "false"):
            return then() if condition.name == "true" else otherwise()
        label = self.fresh()[1:]
        with self._scope() as first:
            then()
        with self._scope() as second:
            otherwise()
        self.do(f"br {condition}, label %{label}.then, label %{label}.else", f"{label}.then:", *first)
        self.do(f"br label %{label}.end", f"{label}.else:", *second)
        self.do(f"br label %{label}.end", f"{label}.end:")

    def leave(self, status: str) -> None:
        """Return early. LLVM wants whatever follows to be in a block of its own, which nothing reaches."""
        self.do(f"ret i32 {status}", f"{self.fresh()[1:]}:")

    def finish(self, header: str, ending: str) -> None:
        lines = [*self._allocas, *self._scopes[0].lines, ending]
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in lines)
        self.module.functions.append(f"define {header} nounwind {{\n{body}\n}}")

    @contextmanager
    def _scope(self) -> Iterator[list[str]]:
        self._scopes.append(_BlockScope())
        yield self._scopes[-1].lines
        self._scopes.pop()

    def _numbered(self, text: str, dtype: str, lanes: int, depth: int, version: int) -> LlvmValue:
        scope = self._scopes[depth]
        found = scope.values.get((text, version))
        if found is None:
            found = scope.values[text, version] = LlvmValue(self.fresh(), dtype, lanes, depth)
            scope.lines.append(f"{found.name} = {text}")
        return found if found.dtype == dtype else found._replace(dtype=dtype)
