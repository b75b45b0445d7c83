"""Expressions and memory accesses as C. Indices are 32-bit wherever their ranges allow."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from tilewright.codegen.c.arithmetic import Arithmetic
from tilewright.ir.expr import FALSE, TRUE, Array, Const, Op, const
from tilewright.ir.index import Clamped, Compound, Index, Var
from tilewright.ir.lanes import Lane
from tilewright.ir.loops import Access
from tilewright.ir.node import Expr, walk

_LONGEST = 100  # characters of an expression, beyond which it gets a name


def identifier(text: str) -> str:
    """The letters and digits of a user's name. With a number after it, it is no dialect's keyword."""
    return re.sub(r"^[\d_]+|_+$", "", re.sub(r"[^a-z0-9]+", "_", text.lower()))[:32].rstrip("_") or "v"


def is_narrow(value: Index) -> bool:
    """Whether every partial sum fits in an int."""
    return abs(value.offset) + sum(abs(c) * max(map(abs, a.range)) for a, c in value.terms.items()) < 2**31


class Values:
    """`lines` collects the definitions that the texts so far rely on. An access has one index, its offset."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.c = arithmetic
        self.lines: list[str] = []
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
        return f"{self.name(access.array)}[{bare(self.text(access.indices[0]))}]"

    def _read(self, access: Access) -> str:
        return self.element(access)

    def _zero(self, dtype: str) -> Expr:
        return const(0, dtype)

    def _compute(self, expr: Expr) -> str:
        c = self.c
        match expr:
            case Const():
                return c.literal(expr.value, expr.dtype)
            case Access():
                zero = self._zero(expr.dtype)
                value = self.text(zero) if expr.predicate is FALSE else self._read(expr)
                if expr.predicate not in (TRUE, FALSE):
                    value = f"({self.text(expr.predicate)} ? {value} : {self.text(zero)})"
                return f"({value} != 0)" if expr.dtype == "bool" else value
            case Op(name="cast", args=(value,)):
                return c.convert(self.text(value), value.dtype, expr.dtype)
            case Op(name="bitcast", args=(value,)):
                return c.bitcast(f"({c.type(value.dtype)}){self.text(value)}", value.dtype, expr.dtype)
            case Op():
                return c.operate(expr.name, expr.args[-1].dtype, [self.text(arg) for arg in expr.args])
        assert isinstance(expr, Index)
        return self._index(expr)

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
