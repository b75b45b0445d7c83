"""What a GPU adds to C's expressions: address spaces, swizzles, and accesses of several elements."""

from collections.abc import Mapping

from tilewright.codegen.c.values import Values, bare
from tilewright.codegen.gpu.arithmetic import GpuArithmetic
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.ir.expr import TRUE, const
from tilewright.ir.index import Var, index, total
from tilewright.ir.lanes import Lane, Pack, bytes_of, lanes_of, pack
from tilewright.ir.loops import Access, Address, Buffer, buffer_of
from tilewright.ir.node import Expr


class GpuValues(Values):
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
        # Added after the rest is widened to 64 bits, what unrolling makes constant joins the instruction.
        fixed = total([(a, c) for a, c in offset.terms.items() if a.free <= self.unrolled], offset.offset)
        return f"({' + '.join([name, *(self.text(x) for x in (offset - fixed, fixed) if x.constant != 0)])})"

    def shared_address(self, access: Access, swizzled: bool = True) -> str:
        buffer = buffer_of(access)
        offset = self._offset(access) if swizzled else self.text(access.indices[0])
        return f"(tw_base + {self.shared[buffer]} + {bytes_of(buffer.dtype)} * {offset})"

    def _offset(self, access: Access) -> str:
        buffer, offset = buffer_of(access), access.indices[0]
        if not buffer.swizzle:
            return self.text(offset)
        # Whole periods of the swizzle stay outside it, where they fold into the instruction.
        piece = 16 // bytes_of(buffer.dtype)
        period = buffer.swizzle // 2 * piece
        whole = total(
            [(a, c) for a, c in offset.terms.items() if c % period == 0], offset.offset // period * period
        )
        rest = self.define("int", self.text(offset - whole))
        return f"({self.text(whole)} + ({rest} ^ ({rest} >> 3 & {(buffer.swizzle // 16 - 1) * piece})))"

    def _compute(self, expr: Expr) -> str:
        c = self.c
        match expr:
            case Address(args=(Access() as element,)):
                return self.shared_address(element, swizzled=False)
            case Lane(args=(packed,)):
                return c.lane(self.define(c.type(packed.dtype), self.text(packed)), packed.dtype, expr.number)
            case Pack():
                return c.pack(expr.dtype, [self.text(arg) for arg in expr.args])
        return super()._compute(expr)

    def _zero(self, dtype: str) -> Expr:
        element, count = lanes_of(dtype)
        return const(0, element) if count == 1 else pack([const(0, element)] * count)

    def _read(self, access: Access) -> str:
        return self._speculated(access) or self.element(access)

    def _speculated(self, read: Access) -> str:
        """A gather is quicker if it reads element 0 for nothing than if each load has a branch."""
        buffer = buffer_of(read)
        if read.predicate is TRUE or buffer.scope != "global" or read.dtype != buffer.dtype:
            return ""
        if index(buffer.elements).range[0] < 1:
            return ""
        test = self._memo[read.predicate] = self.define("bool", self.text(read.predicate))
        offset = f"{test} ? {self.text(read.indices[0])} : 0"
        return self.define(self.c.stored_type(read.dtype), f"{self.name(buffer)}[{offset}]")
