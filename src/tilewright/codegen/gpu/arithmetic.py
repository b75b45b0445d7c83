"""Types, numbers and scalar operations as C. `ir/expr.py` gives the meanings.

Whatever would use an operand twice is a helper function, which is printed once ahead of the kernel.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.codegen.gpu.dialects import Dialect
from tilewright.ir.expr import COMPARISONS, FLOATS, HALVES, TINY, itemsize
from tilewright.ir.lanes import lanes_of

_TYPES = {
    **dict.fromkeys(TINY, "uchar"),
    **{"float16": "ushort", "bfloat16": "ushort", "float32": "float", "float64": "double", "bool": "bool"},
    **{"int16": "short", "int32": "int", "uint8": "uchar", "uint16": "ushort"},
    **{"uint32": "uint", "float32x2": "tw_float2", "float32x4": "tw_float4"},
    **{"float16x2": "uint", "float16x4": "tw_uint2", "float16x8": "tw_uint4"},
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


class Arithmetic:
    """Every text that it takes or gives can stand as an operand with no more brackets."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.helpers: dict[str, str] = {}

    def type(self, dtype: str) -> str:
        return _TYPES.get(dtype) or self.dialect.integers[dtype]

    def stored_type(self, dtype: str) -> str:
        return self.type("uint8" if dtype == "bool" else dtype)

    def literal(self, value: float, dtype: str) -> str:
        if dtype == "bool":
            return "true" if value else "false"
        if dtype in (*HALVES, *TINY) or (dtype in FLOATS and not math.isfinite(value)):
            unsigned = f"uint{8 * itemsize(dtype)}"
            bits = self.literal(int(np.array(value, dtype).view(unsigned)), unsigned)
            return bits if itemsize(dtype) < 4 else self.bitcast(bits, dtype)
        if dtype in FLOATS:
            text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
            return f"({text})" if text[0] == "-" else text
        if dtype == "int32" and abs(value) < 2**31:
            return f"({value})" if value < 0 else str(value)
        bits = int(value) % 2 ** (8 * itemsize(dtype))
        return f"({self.type(dtype)}){bits if bits < 2**16 else f'{bits:#x}u'}"

    def bitcast(self, value: str, dtype: str) -> str:
        return self.dialect.bitcast.format(type=self.type(dtype), value=value)

    def operate(self, name: str, dtype: str, args: Sequence[str]) -> str:
        """`dtype` is that of the last operand."""
        kind, a, b = self.type(dtype), args[0], args[-1]
        match name:
            case "select":
                return f"({a} ? {args[1]} : {b})"
            case "mux":
                return f"({''.join(f'{a} == {n} ? {x} : ' for n, x in enumerate(args[1:-1]))}{b})"
            case "shuffle":
                return self._shuffle(dtype, b, a)
            case "min" | "max":
                wins = ("a < b" if name == "min" else "b < a") + " || a != a" * (dtype in FLOATS)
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
        function = self.dialect.function.format(
            name=_FUNCTIONS.get(name, name), suffix="f" * (dtype == "float32")
        )
        return f"{function}({', '.join(args)})"

    def convert(self, value: str, source: str, dtype: str) -> str:
        if source == "float16":
            return self._call("widen", source, self.dialect.halves["widen"], dtype, [value], "h")
        if dtype == "float16":
            return self._call("narrow", source, self.dialect.halves["narrow"], dtype, [value], "x")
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

    def pack(self, dtype: str, values: Sequence[str]) -> str:
        element, names = lanes_of(dtype)[0], "abcdefgh"[: len(values)]
        words = list(names)
        if element == "float16":
            words = [f"(uint){low} | (uint){high} << 16" for low, high in zip(names[::2], names[1::2])]
        fields = " ".join(f"v.{field} = {word};" for field, word in zip("xyzw", words))
        body = f"{self.type(dtype)} v; {fields} return v;" if len(words) > 1 else f"return {words[0]};"
        return self._call(f"pack{len(values)}", element, body, dtype, values, names)

    def lane(self, packed: str, dtype: str, number: int) -> str:
        element, count = lanes_of(dtype)
        if element != "float16":
            return f"{packed}.{'xyzw'[number]}"
        word = packed if count == 2 else f"{packed}.{'xyzw'[number // 2]}"
        return f"(ushort)({word} >> 16)" if number % 2 else f"(ushort){word}"

    def _on_integers(self, name: str, dtype: str, args: Sequence[str]) -> str:
        """Signed overflow has no meaning in C, so what can wrap is done unsigned."""
        kind, wide = self.type(dtype), self.type("uint64" if itemsize(dtype) == 8 else "uint32")
        signed, negated = dtype.startswith("int"), f"({kind})(0u - ({wide})a)"
        match name:
            case "neg":
                return self._call(name, dtype, f"return {negated};", dtype, args)
            case "abs":
                return (
                    self._call(name, dtype, f"return a < 0 ? {negated} : a;", dtype, args)
                    if signed
                    else args[0]
                )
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

    def _shuffle(self, dtype: str, value: str, mask: str) -> str:
        def moved(word: str) -> str:
            return self.dialect.shuffle.format(value=word, mask=mask)

        kind, wide = self.type(dtype), self.type("uint64")
        if itemsize(dtype) < 8:
            bits = dtype == "float32"
            word = moved(self.bitcast("a", "uint32") if bits else "(uint)a")
            body = f"return {self.bitcast(word, dtype) if bits else f'({kind}){word}'};"
        else:
            halves = f"uint low = {moved('(uint)w')}, high = {moved('(uint)(w >> 32)')};"
            whole = self.bitcast(f"({wide})high << 32 | low", dtype)
            body = f"{wide} w = {self.bitcast('a', 'uint64')}; {halves} return {whole};"
        return self._call(f"shuffle{mask}", dtype, body, dtype, [value])

    def _call(
        self, name: str, dtype: str, body: str, result: str, args: Sequence[str], names: str = "ab"
    ) -> str:
        function = f"tw_{name}_{dtype}"
        parameters = ", ".join(f"{self.type(dtype)} {x}" for x in names[: len(args)])
        self.helpers[function] = (
            f"{self.dialect.inline} {self.type(result)} {function}({parameters}) {{ {body} }}"
        )
        return f"{function}({', '.join(args)})"
