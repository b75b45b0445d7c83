"""What a GPU adds to C's expressions: address spaces, swizzles, and accesses of several elements."""

from collections.abc import Mapping, Sequence

from tilewright.codegen.c.arithmetic import CArithmetic
from tilewright.codegen.c.values import CValues, bare
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.ir.expr import (
    TRUE,
    Const,
    Lane,
    Op,
    Pack,
    bitcast,
    bytes_of,
    const,
    itemsize,
    lanes_of,
    op,
    pack,
)
from tilewright.ir.index import Var, index, total
from tilewright.ir.loops import Access, Address, Buffer, buffer_of
from tilewright.ir.node import Expr

_WHOLE = 2**23  # from here on, a float32's lowest bit is worth 1


def without_small_conversions(expr: Expr) -> Expr:
    """A rewrite rule: a bit field less a whole number, with no conversion. The result has the same bits."""
    match expr:
        case Op(name="sub", args=(Op(name="cast", dtype="float32", args=(field,)), Const() as zero)):
            if _bits_of(field) < _WHOLE and zero.value in range(256):
                raised = bitcast(op("or", field, const(0x4B000000, "int32")), "float32")  # _WHOLE + field
                return op("sub", raised, const(_WHOLE + zero.value, "float32"))
    return expr


def _bits_of(expr: Expr) -> int:
    """Those that may be set in an int32."""
    match expr:
        case Const(dtype="int32"):
            return int(expr.value) % 2**32
        case Op(name="and" | "or" as name, dtype="int32", args=(a, b)):
            return _bits_of(a) & _bits_of(b) if name == "and" else _bits_of(a) | _bits_of(b)
        case Op(name="shl", dtype="int32", args=(a, Const() as places)):
            return (_bits_of(a) << int(places.value) % 32) % 2**32
    return 2**32 - 1


class GpuArithmetic(CArithmetic):
    """Adds packed values, conversions of float16, dot products and shuffles."""

    language: Dialect

    def type(self, dtype: str) -> str:
        """Any packed value but one of float32 is held in unsigned words."""
        (element, count), words = lanes_of(dtype), bytes_of(dtype) // 4
        if count == 1:
            return super().type(dtype)
        return "uint" if words == 1 else f"tw_{'float' if element == 'float32' else 'uint'}{words}"

    def operate(self, name: str, dtype: str, args: Sequence[str]) -> str:
        if name == "shuffle":
            return self._shuffle(dtype, args[-1], args[0])
        return super().operate(name, dtype, args)

    def convert(self, value: str, source: str, dtype: str) -> str:
        if source == "float16":
            return self._call("widen", source, self.language.fp16["widen"], dtype, [value], "h")
        if dtype == "float16":
            return self._call("narrow", source, self.language.fp16["narrow"], dtype, [value], "x")
        return super().convert(value, source, dtype)

    def pack(self, dtype: str, values: Sequence[str]) -> str:
        element, names = lanes_of(dtype)[0], "abcdefghijklmnop"[: len(values)]
        words = list(names)
        if element != "float32":
            bits, cast = 8 * itemsize(element), "(uint)(uchar)" if element == "int8" else "(uint)"
            fields = [
                f"{cast}{name} << {n * bits % 32}".removesuffix(" << 0") for n, name in enumerate(names)
            ]
            words = [" | ".join(fields[n : n + 32 // bits]) for n in range(0, len(fields), 32 // bits)]
        stores = " ".join(f"v.{field} = {word};" for field, word in zip("xyzw", words))
        body = f"{self.type(dtype)} v; {stores} return v;" if len(words) > 1 else f"return {words[0]};"
        return self._call(f"pack{len(values)}", element, body, dtype, values, names)

    def lane(self, packed: str, dtype: str, number: int) -> str:
        element = lanes_of(dtype)[0]
        position, shift = divmod(number * 8 * itemsize(element), 32)
        word = packed if bytes_of(dtype) == 4 else f"{packed}.{'xyzw'[position]}"
        if element == "float32":
            return word
        return f"({self.type(element)})({word} >> {shift})" if shift else f"({self.type(element)}){word}"

    def dot(self, name: str, args: Sequence[Expr], texts: Sequence[str]) -> str:
        a, b = (int(lanes_of(arg.dtype)[0] == "int8") for arg in args[:2])
        body = self.language.dots[name].format(a="us"[a], b="us"[b], a_signed=a, b_signed=b)
        return self._call(f"{name}_{'us'[a]}{'us'[b]}", "int32", body, "int32", texts, "abc")

    def _shuffle(self, dtype: str, value: str, mask: str) -> str:
        def moved(word: str) -> str:
            return self.language.shuffle.format(value=word, mask=mask)

        kind, wide = self.type(dtype), self.type("uint64")
        if dtype == "float32":
            body = f"return {self.bitcast(moved(self.bitcast('a', dtype, 'uint32')), 'uint32', dtype)};"
        elif itemsize(dtype) < 8:
            body = f"return ({kind}){moved('(uint)a')};"
        else:
            halves = f"uint low = {moved('(uint)w')}, high = {moved('(uint)(w >> 32)')};"
            whole = self.bitcast(f"({wide})high << 32 | low", "uint64", dtype)
            body = f"{wide} w = {self.bitcast('a', dtype, 'uint64')}; {halves} return {whole};"
        return self._call(f"shuffle{mask}", dtype, body, dtype, [value])


class GpuValues(CValues):
    c: GpuArithmetic

    def __init__(self, dialect: Dialect, shared: Mapping[Buffer, int]) -> None:
        super().__init__(GpuArithmetic(dialect))
        self.dialect, self.shared = dialect, shared
        self.unrolled: set[Var] = set()

    def element(self, access: Access) -> str:
        buffer = buffer_of(access)
        if access.dtype == buffer.dtype and buffer.scope != "global":
            return f"{self.name(buffer)}[{bare(self._offset(access))}]"
        if access.dtype == buffer.dtype:
            return f"(*{self.pointer(access)})"
        space = self.dialect.shared_space if buffer.scope == "shared" else self.dialect.device_space
        return f"(*({space}{self.c.type(access.dtype)}*){self.pointer(access)})"

    def pointer(self, access: Access) -> str:
        offset, name = access.indices[0], self.name(access.array)
        if buffer_of(access).scope != "global":
            return f"({name} + {self._offset(access)})"
        # What unrolling makes constant is added last, in 64 bits, so that it becomes an immediate offset.
        fixed = total([(a, c) for a, c in offset.terms.items() if a.free <= self.unrolled], offset.offset)
        return f"({' + '.join([name, *(self.text(x) for x in (offset - fixed, fixed) if x.constant != 0)])})"

    def shared_address(self, access: Access, swizzled: bool = True) -> str:
        buffer = buffer_of(access)
        offset = self._offset(access) if swizzled else self.text(access.indices[0])
        return f"(tw_base + {self.shared[buffer]} + {bytes_of(buffer.dtype)} * (uint){offset})"

    def _offset(self, access: Access) -> str:
        buffer, offset = buffer_of(access), access.indices[0]
        if not buffer.swizzle:
            return self.text(offset)
        # Whole periods of the swizzle stay outside it, where they fold into the instruction.
        piece = 16 // bytes_of(buffer.dtype)
        period = buffer.swizzle // 2 * piece
        periods = [(a, c) for a, c in offset.terms.items() if c % period == 0]
        whole = total(periods, offset.offset // period * period)
        rest = self.define("int", self.text(offset - whole))
        return f"({self.text(whole)} + ({rest} ^ ({rest} >> 3 & {(buffer.swizzle // 16 - 1) * piece})))"

    def _compute(self, expr: Expr) -> str:
        c = self.c
        match expr:
            case Address(args=(Access() as element,)):
                return self.shared_address(element, swizzled=False)
            case Lane(args=(packed,)):
                return c.lane(self.define(c.type(packed.dtype), self.text(packed)), packed.dtype, expr.number)
            case Op(name=name) if name.startswith("dot."):
                return c.dot(name.removeprefix("dot."), expr.args, [self.text(arg) for arg in expr.args])
            case Pack():
                return c.pack(expr.dtype, [self.text(arg) for arg in expr.args])
        return super()._compute(expr)

    def _zero(self, dtype: str) -> Expr:
        element, count = lanes_of(dtype)
        return const(0, element) if count == 1 else pack([const(0, element)] * count)

    def _read(self, access: Access) -> str:
        return self._speculated(access) or self.element(access)

    def _speculated(self, read: Access) -> str:
        """Where the predicate is false, read element 0 and ignore it. That is quicker than a branch."""
        buffer = buffer_of(read)
        if read.predicate is TRUE or buffer.scope != "global" or read.dtype != buffer.dtype:
            return ""
        if index(buffer.elements).range[0] < 1:
            return ""
        test = self._memo[read.predicate] = self.define("bool", self.text(read.predicate))
        offset = f"{test} ? {self.text(read.indices[0])} : 0"
        return self.define(self.c.stored_type(read.dtype), f"{self.name(buffer)}[{offset}]")
