"""Types, numbers and scalar operations as WGSL. `ir/expr.py` gives the meanings.

An integer of 8 or 16 bits is held in 32, and one of 64 bits as two words, low first. A narrow float, and a
packed value, is held as its bits. Every operand is a name or a literal.
"""

import functools
import re
from collections.abc import Sequence
from importlib import resources

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.ir.expr import COMPARISONS, INTEGERS, bytes_of, itemsize, lanes_of

WORDS = {1: "u32", 2: "vec2u", 4: "vec4u"}

_TYPES = {"float32": "f32", "bool": "bool", "int8": "i32", "int16": "i32", "int32": "i32"}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_BUILT_IN = ("abs", "sqrt", "floor", "ceil", "round", "fma", "exp")


def type_of(dtype: str) -> str:
    return _TYPES.get(dtype) or WORDS[words_in(dtype)]


def words_in(dtype: str) -> int:
    return max(bytes_of(dtype) // 4, 1)


def literal(value: float, dtype: str) -> str:
    kind = type_of(dtype)
    if kind == "bool":
        return "true" if value else "false"
    if kind == "i32":
        return f"{value}i" if value >= 0 else f"i32({value})"
    if kind == "vec2u":
        return f"vec2u({int(value) % 2**32}u, {(int(value) >> 32) % 2**32}u)"
    if kind == "f32" and (2**-126 <= abs(value) < 2**127 or str(value) == "0.0"):
        return f"{np.float32(value)!s}f" if value >= 0 else f"({np.float32(value)!s}f)"
    bits = f"{int(np.array(value, dtype).view(f'u{itemsize(dtype)}'))}u"
    return f"tw_float({bits})" if kind == "f32" else bits  # a constant cannot be infinite, but a call can


def to_bits(value: str, dtype: str) -> str:
    """As words. Those above a narrow type's own may be anything."""
    kind = type_of(dtype)
    if kind == "bool":
        return f"u32({value})"
    return f"bitcast<u32>({value})" if kind in ("f32", "i32") else value


def from_bits(bits: str, dtype: str) -> str:
    """Those above a narrow type's own are ignored."""
    kind, spare = type_of(dtype), 32 - 8 * bytes_of(dtype)
    if kind == "bool":
        return f"((({bits}) & 255u) != 0u)"
    if kind == "i32" and spare:
        return f"(bitcast<i32>(({bits}) << {spare}u) >> {spare}u)"
    if kind in ("f32", "i32"):
        return f"bitcast<{kind}>({bits})"
    return f"(({bits}) & {2 ** (32 - spare) - 1}u)" if spare > 0 else bits


def pack(dtype: str, values: Sequence[str]) -> str:
    element = lanes_of(dtype)[0]
    words, width = [to_bits(value, element) for value in values], 8 * itemsize(element)
    if width < 32:
        fields = [f"(({bits} & {2**width - 1}u) << {k * width % 32}u)" for k, bits in enumerate(words)]
        words = [" | ".join(fields[k : k + 32 // width]) for k in range(0, len(fields), 32 // width)]
    return f"{type_of(dtype)}({', '.join(words)})"


def lane(packed: str, dtype: str, number: int) -> str:
    element = lanes_of(dtype)[0]
    word, byte = divmod(number * itemsize(element), 4)
    bits = f"{packed}.{'xyzw'[word]}" if words_in(dtype) > 1 else packed
    return from_bits(f"{bits} >> {8 * byte}u" if byte else bits, element)


def operate(name: str, dtype: str, args: Sequence[str]) -> str:
    """`dtype` is that of the last operand."""
    kind, a, b = type_of(dtype), args[0], args[-1]
    if name == "select":
        return f"select({b}, {args[1]}, {a})"
    if name == "not":
        return f"!{a}" if kind == "bool" else from_bits(f"~{to_bits(a, dtype)}", dtype)
    if kind == "bool":
        if name in ("lt", "le"):
            return f"u32({a}) {_INFIX[name]} u32({b})"
        infix = {"min": "&", "max": "|", "xor": "!="}
        return f"{a} {(_INFIX | infix)[name]} {b}"
    if kind == "vec2u":
        return _on_pairs(name, dtype, args)
    if name == "ne":  # `!=` may be false of NaN
        return f"!({a} == {b})"
    if name in COMPARISONS or (kind == "f32" and name in _INFIX):
        return f"{a} {_INFIX[name]} {b}"
    if kind == "f32":
        return f"{name}({', '.join(args)})" if name in _BUILT_IN else _call(name, kind, args)
    if name in ("min", "max"):
        return f"{name}({a}, {b})"
    exact = f"{a} {_INFIX[name]} {b}" if name in _INFIX and name != "div" else _call(name, kind, args)
    return exact if itemsize(dtype) == 4 else from_bits(to_bits(exact, dtype), dtype)


def _on_pairs(name: str, dtype: str, args: Sequence[str]) -> str:
    a, b, kind = args[0], args[-1], f"{dtype[0]}64"
    match name:
        case "and" | "or" | "xor":
            return f"{a} {_INFIX[name]} {b}"
        case "eq" | "ne":
            return f"{'all' if name == 'eq' else 'any'}({a} {_INFIX[name]} {b})"
        case "le":
            return f"!tw_lt_{kind}({b}, {a})"
        case "min" | "max":
            return f"select({', '.join(args if name == 'max' else args[::-1])}, tw_lt_{kind}({a}, {b}))"
        case "add" | "sub" | "mul" | "neg" | "shl":
            kind = "u64"  # whose bits are the same
    return _call(name, kind, args)


def _call(name: str, kind: str, args: Sequence[str]) -> str:
    if f"tw_{name}_{kind}" not in _library():
        raise UnsupportedError(f"WebGPU has no form of the operation {name!r}. Use the target 'cpu'.")
    return f"tw_{name}_{kind}({', '.join(args)})"


def convert(value: str, source: str, dtype: str) -> str:
    old, new = type_of(source), type_of(dtype)
    if dtype == "bool":
        return operate("ne", source, [value, literal(0.0 if old == "f32" else 0, source)])
    if old == "bool":
        return f"vec2u(u32({value}), 0u)" if new == "vec2u" else f"{new}({value})"
    if new == "f32":
        return f"tw_f32_of_{source[0]}64({value})" if old == "vec2u" else f"f32({value})"
    assert dtype in INTEGERS
    if old == "f32":
        whole = f"tw_{dtype[0]}{32 * words_in(dtype)}_of_f32({value})"
        if itemsize(dtype) >= 4:
            return whole
        limits = np.iinfo(dtype)
        return f"clamp({whole}, {literal(limits.min, dtype)}, {literal(limits.max, dtype)})"
    if new != "vec2u":
        return from_bits(f"{value}.x" if old == "vec2u" else to_bits(value, source), dtype)
    return {"vec2u": value, "i32": f"tw_i64({value})", "u32": f"vec2u({value}, 0u)"}[old]


@functools.cache
def _library() -> dict[str, str]:
    text = resources.files(__package__).joinpath("library.wgsl").read_text(encoding="utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^fn (\w+)\(.*?}\n(?![ }])", text, re.M | re.S)}


def helpers_of(text: str) -> list[str]:
    """The library's functions that some code calls, and those that they call."""
    library, found, waiting = _library(), set[str](), [text]
    while waiting:
        new = (set(re.findall(r"tw_\w+", waiting.pop())) & library.keys()) - found
        found |= new
        waiting += [library[name] for name in new]
    return [code for name, code in library.items() if name in found]
