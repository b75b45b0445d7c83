"""Types, numbers and scalar operations as C. `ir/expr.py` gives the meanings.

Whatever would use an operand twice is a helper function, which is printed once ahead of the kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.expr import COMPARISONS, FLOATS, FP16_TYPES, INTEGERS, LOW_BIT_TYPES, itemsize

_HELD_AS = dict.fromkeys(LOW_BIT_TYPES, "uint8") | dict.fromkeys(FP16_TYPES, "uint16")
_TYPES = {
    **{"float32": "float", "float64": "double", "bool": "bool", "int16": "short", "int32": "int"},
    **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint"},
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


@dataclass(frozen=True)
class Language:
    """How a language of C's family spells types and scalar operations. Each text is a format string."""

    language: str
    bitcast: str  # of type, value; without one, the bits go through a union
    function: str  # a mathematical one, of name, suffix
    inline: str  # starts a helper function
    integers: Mapping[str, str]  # the types that do not have a GPU's usual name
    # Compilers fuse a product into a sum unless they are told not to, by a preamble or by these.
    spellings: Mapping[tuple[str, str], str]  # of operands, by operation and type


C99 = Language(
    language="C99",
    bitcast="",
    function="{name}{suffix}",
    inline="static inline",
    integers={dtype: f"{dtype}_t" for dtype in INTEGERS},
    spellings={("fma", "float32"): "TW_FMA(f, {}, {}, {})", ("fma", "float64"): "TW_FMA(, {}, {}, {})"},
)


def held_as(dtype: str) -> str:
    """The type of the array that holds such elements."""
    return "uint8" if dtype == "bool" else _HELD_AS.get(dtype, dtype)


class CArithmetic:
    """Every text that it takes or gives can stand as an operand with no more brackets."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.helpers: dict[str, str] = {}

    def type(self, dtype: str) -> str:
        held = _HELD_AS.get(dtype, dtype)
        return self.language.integers.get(held) or _TYPES[held]

    def stored_type(self, dtype: str) -> str:
        return self.type(held_as(dtype))

    def literal(self, value: float, dtype: str) -> str:
        if dtype == "bool":
            return "true" if value else "false"
        if dtype in (*FP16_TYPES, *LOW_BIT_TYPES) or (dtype in FLOATS and not math.isfinite(value)):
            unsigned = f"uint{8 * itemsize(dtype)}"
            bits = self.literal(int(np.array(value, dtype).view(unsigned)), unsigned)
            return bits if itemsize(dtype) < 4 else self.bitcast(bits, unsigned, dtype)
        if dtype in FLOATS:
            text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
            return f"({text})" if text[0] == "-" else text
        if dtype == "int32" and abs(value) < 2**31:
            return f"({value})" if value < 0 else str(value)
        bits = int(value) % 2 ** (8 * itemsize(dtype))
        return f"({self.type(dtype)}){bits if bits < 2**16 else f'{bits:#x}u'}"

    def bitcast(self, value: str, source: str, dtype: str) -> str:
        if self.language.bitcast:
            return self.language.bitcast.format(type=self.type(dtype), value=value)
        body = f"union {{ {self.type(source)} from; {self.type(dtype)} to; }} u; u.from = a; return u.to;"
        return self._call(f"as_{dtype}", source, body, dtype, [value])

    def operate(self, name: str, dtype: str, args: Sequence[str]) -> str:
        """`dtype` is that of the last operand."""
        kind, a, b = self.type(dtype), args[0], args[-1]
        if spelling := self.language.spellings.get((name, dtype)):
            return spelling.format(*args)
        match name:
            case "select":
                return f"({a} ? {args[1]} : {b})"
            case "mux":
                return f"({''.join(f'{a} == {n} ? {x} : ' for n, x in enumerate(args[1:-1]))}{b})"
            case "min" | "max":
                wins = "a < b" if name == "min" else "b < a"
                if dtype in FLOATS:
                    wins += " || a != a"
                return self._call(name, dtype, f"return {wins} ? a : b;", dtype, args)
            case "and" | "or" if dtype == "bool":
                return f"({a} {_INFIX[name] * 2} {b})"
            case "not":
                return f"(!{a})" if dtype == "bool" else f"({kind})~{a}"
        if name in COMPARISONS or (dtype in FLOATS and name in _INFIX):
            return f"({a} {_INFIX[name]} {b})"
        if dtype not in FLOATS:
            return self._on_integers(name, dtype, args)
        if name == "neg":
            return f"(-{a})"
        suffix = "f" if dtype == "float32" else ""
        function = self.language.function.format(name=_FUNCTIONS.get(name, name), suffix=suffix)
        return f"{function}({', '.join(args)})"

    def compare(self, name: str, dtype: str, args: Sequence[str]) -> str:
        """As `operate`, but through a helper function."""
        return self._call(name, dtype, f"return a {_INFIX[name]} b;", "bool", args)

    def convert(self, value: str, source: str, dtype: str) -> str:
        if dtype == "bool":
            return f"({value} != 0)"
        if source not in FLOATS or dtype in FLOATS:
            return f"({self.type(dtype)}){value}"
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        body = (
            f"return a != a ? {self.literal(0, dtype)} : a <= {self.literal(float(low), source)} ? "
            f"{self.literal(low, dtype)} : a >= {self.literal(float(high + 1), source)} ? "
            f"{self.literal(high, dtype)} : ({self.type(dtype)})a;"
        )
        return self._call(f"to_{dtype}", source, body, dtype, [value])

    def _on_integers(self, name: str, dtype: str, args: Sequence[str]) -> str:
        """Signed overflow has no meaning in C, so what can wrap is done unsigned."""
        kind, wide = self.type(dtype), self.type("uint64" if itemsize(dtype) == 8 else "uint32")
        signed, negated = dtype.startswith("int"), f"({kind})(0u - ({wide})a)"
        match name:
            case "neg":
                return self._call(name, dtype, f"return {negated};", dtype, args)
            case "abs" if signed:
                return self._call(name, dtype, f"return a < 0 ? {negated} : a;", dtype, args)
            case "abs":
                return args[0]
            case "div" | "mod":
                exact = f"a {'/' if name == 'div' else '%'} b"
                if signed:
                    overshot = "a % b != 0 && (a < 0) != (b < 0)"
                    floored = f"{exact} + ({overshot} ? {'-1' if name == 'div' else 'b'} : 0)"
                    exact = f"b == -1 ? {negated if name == 'div' else 0} : {floored}"
                return self._call(name, dtype, f"return ({kind})(b == 0 ? 0 : {exact});", dtype, args)
            case "shr":
                return f"({kind})(({kind}){args[0]} >> {args[1]})"
        return f"({kind})(({wide}){args[0]} {_INFIX[name]} ({wide}){args[1]})"

    def _call(
        self, name: str, dtype: str, body: str, result: str, args: Sequence[str], names: str = "ab"
    ) -> str:
        function = f"tw_{name}_{dtype}"
        parameters = ", ".join(f"{self.type(dtype)} {x}" for x in names[: len(args)])
        signature = f"{self.type(result)} {function}({parameters})"
        self.helpers[function] = f"{self.language.inline} {signature} {{ {body} }}"
        return f"{function}({', '.join(args)})"
