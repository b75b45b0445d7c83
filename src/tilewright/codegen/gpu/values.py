"""Expressions and memory accesses as C. Indices are 32-bit wherever their ranges allow."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from tilewright.codegen.gpu.arithmetic import Arithmetic
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.ir.expr import TRUE, Array, Const, Op, const
from tilewright.ir.index import Clamped, Compound, Index, Var, index, total
from tilewright.ir.lanes import Lane, Pack, bytes_of, lanes_of, pack
from tilewright.ir.loops import Access, Address, Buffer, buffer_of
from tilewright.ir.node import Expr, walk

_LONGEST = 100  # characters of an expression, beyond which it gets a name


def identifier(text: str) -> str:
    """The letters and digits of a user's name. With a number after it, it is no dialect's keyword."""
    return re.sub(r"^[\d_]+|_+$", "", re.sub(r"[^a-z0-9]+", "_", text.lower()))[:32].rstrip("_") or "v"


def is_narrow(value: Index) -> bool:
    """Whether every partial sum fits in an int."""
    return abs(value.offset) + sum(abs(c) * max(map(abs, a.range)) for a, c in value.terms.items()) < 2**31


class Values:
    """`lines` collects the definitions that the texts given so far rely on."""

    def __init__(self, dialect: Dialect, shared: Mapping[Buffer, int]) -> None:
        self.dialect, self.c, self.shared = dialect, Arithmetic(dialect), shared
        self.lines: list[str] = []
        self.unrolled: set[Var] = set()
        self.named: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._memo: dict[Expr, str] = {}
        self._uses: Counter[Expr] = Counter()

    def name(self, thing: Var | Array, stem: str = "") -> str:
        if thing not in self.named:
            self.named[thing] = self._fresh(identifier(stem or thing.name))
        return self.named[thing]

    def begin(self, roots: Sequence[Expr]) -> None:
        """Start on the expressions of one statement."""
        self._memo = {}
        self._uses = Counter([*roots, *(arg for expr in walk(roots) for arg in expr.args)])

    def text(self, expr: Expr) -> str:
        if expr not in self._memo:
            text = self._compute(expr)
            # All of a warp must reach a shuffle, so it cannot stand in one arm of a selection.
            once = isinstance(expr, Op) and expr.name in ("shuffle", "mux")
            if (
                expr.args
                and not isinstance(expr, Lane)
                and (once or self._uses[expr] > 1 or len(text) > _LONGEST)
            ):
                text = self.define(self.type(expr), text)
            self._memo[expr] = text
        return self._memo[expr]

    def define(self, kind: str, text: str) -> str:
        if re.fullmatch(r"t_\d+", text):
            return text
        name = self._fresh("t")
        self.lines.append(f"const {kind} {name} = {bare(text)};")
        return name

    def type(self, expr: Expr) -> str:
        return "int" if isinstance(expr, Index) and is_narrow(expr) else self.c.type(expr.dtype)

    def element(self, access: Access) -> str:
        """As something that can be assigned to."""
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
            case Const():
                return c.literal(expr.value, expr.dtype)
            case Access():
                value = self._speculated(expr) or self.element(expr)
                if expr.predicate is not TRUE:
                    element, count = lanes_of(expr.dtype)
                    zero = const(0, element) if count == 1 else pack([const(0, element)] * count)
                    value = f"({self.text(expr.predicate)} ? {value} : {self.text(zero)})"
                return f"({value} != 0)" if expr.dtype == "bool" else value
            case Address(args=(Access() as element,)):
                return self.shared_address(element, swizzled=False)
            case Lane(args=(packed,)):
                return c.lane(self.define(c.type(packed.dtype), self.text(packed)), packed.dtype, expr.number)
            case Pack():
                return c.pack(expr.dtype, [self.text(arg) for arg in expr.args])
            case Op(name="cast", args=(value,)):
                return c.convert(self.text(value), value.dtype, expr.dtype)
            case Op(name="bitcast", args=(value,)):
                return c.bitcast(f"({c.type(value.dtype)}){self.text(value)}", expr.dtype)
            case Op():
                return c.operate(expr.name, expr.args[-1].dtype, [self.text(arg) for arg in expr.args])
        assert isinstance(expr, Index)
        return self._index(expr)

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

    def _index(self, expr: Index) -> str:
        c, kind = self.c, self.type(expr)
        match expr:
            case Var():
                return self.name(expr)
            case Clamped():
                inside = c.operate("min", "int64", [self.text(expr.args[0]), self.text(expr.extent - 1)])
                return f"({kind}){c.operate('max', 'int64', [inside, '0'])}"
            case Compound(kind="mul"):
                return f"(({kind}){' * '.join(map(self.text, expr.parts))})"
            case Compound(parts=(first, second)):
                dtype = "int32" if is_narrow(first) and is_narrow(second) else "int64"
                a, b, divisor = self.text(first), self.text(second), second.constant or 0
                if expr.kind in ("min", "max"):
                    text = c.operate(expr.kind, dtype, [a, b])
                elif divisor.bit_count() == 1 and divisor < 2**31:
                    text = (
                        f"({a} >> {divisor.bit_length() - 1})"
                        if expr.kind == "div"
                        else f"({a} & {divisor - 1})"
                    )
                elif divisor and first.range[0] >= 0:
                    text = f"({kind})(({c.type('u' + dtype)}){a} {'/' if expr.kind == 'div' else '%'} {b})"
                else:
                    text = c.operate(expr.kind, dtype, [a, b])
                return text
        if not expr.terms:
            return c.literal(expr.offset, "int32" if kind == "int" else "int64")
        widened = "" if kind == "int" else f"({kind})"
        parts = [
            f"{'-' if n < 0 else '+'} {widened}{self.text(atom)}{f' * {abs(n)}' * (abs(n) != 1)}"
            for atom, n in expr.terms.items()
        ]
        parts += [f"{'-' if expr.offset < 0 else '+'} {abs(expr.offset)}"] * (expr.offset != 0)
        return f"({' '.join(parts).removeprefix('+ ')})"

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem] - 1}"


def bare(text: str) -> str:
    """Without brackets around the whole of it."""
    depths = list(accumulate((char == "(") - (char == ")") for char in text))
    return text[1:-1] if len(text) > 1 and 0 not in depths[:-1] else text
