"""What a GPU adds to C's arithmetic: packed values, conversions of float16, and shuffles."""

from collections.abc import Sequence

from tilewright.codegen.c.arithmetic import Arithmetic
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.ir.expr import itemsize
from tilewright.ir.lanes import lanes_of

_PACKED = {
    **{"float32x2": "tw_float2", "float32x4": "tw_float4"},
    **{"float16x2": "uint", "float16x4": "tw_uint2", "float16x8": "tw_uint4"},
}


class GpuArithmetic(Arithmetic):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.dialect = dialect

    def type(self, dtype: str) -> str:
        return _PACKED.get(dtype) or super().type(dtype)

    def operate(self, name: str, dtype: str, args: Sequence[str]) -> str:
        if name == "shuffle":
            return self._shuffle(dtype, args[-1], args[0])
        return super().operate(name, dtype, args)

    def convert(self, value: str, source: str, dtype: str) -> str:
        if source == "float16":
            return self._call("widen", source, self.dialect.halves["widen"], dtype, [value], "h")
        if dtype == "float16":
            return self._call("narrow", source, self.dialect.halves["narrow"], dtype, [value], "x")
        return super().convert(value, source, dtype)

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

    def _shuffle(self, dtype: str, value: str, mask: str) -> str:
        def moved(word: str) -> str:
            return self.dialect.shuffle.format(value=word, mask=mask)

        kind, wide = self.type(dtype), self.type("uint64")
        if itemsize(dtype) < 8:
            bits = dtype == "float32"
            word = moved(self.bitcast("a", dtype, "uint32") if bits else "(uint)a")
            body = f"return {self.bitcast(word, 'uint32', dtype) if bits else f'({kind}){word}'};"
        else:
            halves = f"uint low = {moved('(uint)w')}, high = {moved('(uint)(w >> 32)')};"
            whole = self.bitcast(f"({wide})high << 32 | low", "uint64", dtype)
            body = f"{wide} w = {self.bitcast('a', dtype, 'uint64')}; {halves} return {whole};"
        return self._call(f"shuffle{mask}", dtype, body, dtype, [value])
