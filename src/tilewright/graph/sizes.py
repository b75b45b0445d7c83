"""Dynamic shapes: what a graph knows about its symbolic dimensions, and what it leaves to a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.graph.symbolic import folded, with_symbols
from tilewright.ir.expr import FALSE, TRUE, Op, const, op, slack
from tilewright.ir.index import Compound, Index, Size, Var, index, name_of, size, typical
from tilewright.ir.node import Expr, rewriter
from tilewright.ir.term import Term
from tilewright.ops.arguments import BroadcastError

LARGEST = 2**47  # a number that is read as a size is cut to this, which no memory holds
_LONGEST_NAME = 40  # of a symbol that is named after its formula


class ContradictionError(ModelError):
    """A requirement that fails whatever the symbolic dimensions are."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """`var` takes the value of `expr`, which may read small values of the graph."""

    var: Var
    expr: Expr

    def __str__(self) -> str:
        return f"{self.var} = {self.expr}"


@dataclass(frozen=True, eq=False)
class Requirement:
    """The run fails with `message` unless `expr` is true."""

    expr: Expr
    message: str

    def __str__(self) -> str:
        return f"require {self.expr}"


@dataclass
class Facts:
    """What holds from here on, given the effects so far."""

    true: set[Expr] = field(default_factory=set)
    natural: set[Index] = field(default_factory=set)  # sizes that are not negative
    named: dict[tuple[Expr, float], Var] = field(default_factory=dict)
    stretched: dict[Size, frozenset[Size]] = field(default_factory=dict)  # the sizes that broadcast to each
    flags: dict[Size, bool] = field(default_factory=dict)  # whether each is set, as in an arm of a branch

    def copy(self) -> Facts:
        return replace(self, **{name: held.copy() for name, held in vars(self).items()})


@dataclass(kw_only=True)
class Sizes:
    """The part of a graph that deals in sizes. `label` names what is being added, for messages."""

    effects: list[Any] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts, repr=False)
    label: str = ""

    def labelled(self, message: str) -> str:
        return f"{self.label}: {message}" if self.label else message

    def least(self, n: Size) -> float:
        """A lower bound."""
        if isinstance(n, int):
            return n
        facts = [fact for fact in self.facts.natural if fact.free <= n.free]
        raised: dict[Expr, Expr] = {}  # so that a symbol's own range starts where the facts say
        for fact in sorted(facts, key=lambda fact: -fact.offset):
            if isinstance(var := fact - fact.offset, Var) and 0 <= var.range[0] < -fact.offset:
                raised[var] = var - fact.offset - int(var.range[0])
        return max(x.range[0] for x in (n, index(with_symbols(n, raised)), *(n - fact for fact in facts)))

    def fold(self, expr: Expr) -> Expr:
        """One operation, simplified by the facts."""
        return TRUE if expr in self.facts.true else folded(expr, self.least, self._require_narrow)

    def simplified(self, formula: Term) -> Term:
        return Term(rewriter(self.fold)(formula.expr))

    def size_of(self, formula: Term, name: str, least: float = 0, like: Size | None = None) -> Size:
        """An int64 formula as a size. Its maker sees to it that it is at least `least`."""
        expr = self.simplified(formula).expr
        if isinstance(expr, Index):
            return size(expr)
        if (expr, least) not in self.facts.named:
            name = name if len(name) <= _LONGEST_NAME else f"size{len(self.facts.named)}"
            var = Var(name, least=least, typical=64 if like is None else max(typical(like), 1))
            self.facts.named[expr, least] = var
            bounded = op("max", op("min", expr, index(LARGEST)), index(int(max(least, -LARGEST))))
            self.effects.append(Symbol(var, bounded))
        return self.facts.named[expr, least]

    def integer_of(self, formula: Term, name: str) -> Size:
        """As `size_of`, for a number of either sign."""
        return self.size_of(formula.astype("int64"), name, least=-math.inf)

    def flag_of(self, condition: Term, name: str) -> Size:
        """1 or 0, which is a number if the condition is known now."""
        return self.size_of(condition.astype("int64"), name)

    def decided(self, flag: Size) -> bool | None:
        """Whether a flag is set, if that is the same in every run that gets here."""
        return flag != 0 if isinstance(flag, int) else self.facts.flags.get(flag)

    def assume(self, flag: Size, is_set: bool) -> None:
        self.facts.flags[flag] = is_set
        match next((expr for (expr, _), var in self.facts.named.items() if var is flag), None):
            case Op(name="cast", args=(Op(name="eq") as test,)) if is_set:
                self.facts.true.add(test)

    def rule_out(self, flag: Size, is_set: bool, message: str) -> None:
        """Fail the runs in which a flag is so."""
        self.require(term(flag) == 0 if is_set else term(flag) != 0, message)
        self.assume(flag, not is_set)

    def require(self, condition: Term | bool, message: str) -> None:
        expr = const(condition, "bool") if isinstance(condition, bool) else self.simplified(condition).expr
        if expr is FALSE:
            raise ContradictionError(message)
        if expr is not TRUE:
            self.facts.true.add(expr)
            match expr:
                case Op(name="le" | "lt", args=(Index() as a, Index() as b)):
                    self.facts.natural.add(slack(expr.name, a, b))
            self.effects.append(Requirement(expr, self.labelled(message)))

    def require_natural(self, n: Size, message: str = "") -> None:
        if self.least(n) < 0:
            self.require(term(n) >= 0, message or f"the size {n} would be negative. An input is too small.")
            self.facts.natural.add(index(n))

    def require_uncut(self, n: Size) -> None:
        """Refuse a number from data that was cut to LARGEST. An empty tensor would not show it."""
        if isinstance(n, Var) and n.range[0] == -math.inf:
            message = f"the size {n} would run any machine out of memory. Check the input that gives it."
            self.require((term(n) < LARGEST) & (term(n) > -LARGEST), message)

    def extents(self, sizes: Sequence[Size], message: str) -> tuple[Size, ...]:
        """Numbers of either sign as sizes that are known not to be negative."""
        for n in sizes:
            self.require_natural(n, message)
            self.require_uncut(n)
        return tuple(self._unsigned(n) for n in sizes)

    def _unsigned(self, n: Size) -> Size:
        if isinstance(n, int) or n.range[0] > -math.inf:
            return n
        if (n, 0) not in self.facts.named:
            self.facts.named[n, 0] = var = Var(name_of(n), least=0, typical=max(typical(n), 1))
            self.effects.append(Symbol(var, n))
        return self.facts.named[n, 0]

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        if not self.are_equal(a, b):
            self.require(term(a) == b, message)

    def are_equal(self, a: Size, b: Size) -> bool:
        tests = (op("eq", index(x), index(y)) for x, y in ((a, b), (b, a)))
        return any(test is TRUE or test in self.facts.true for test in tests)

    def broadcast_shape(self, *shapes: Sequence[Size]) -> tuple[Size, ...]:
        """NumPy's, with whatever cannot be proved left to the run."""
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
            clash = BroadcastError(shapes, axis)
            message = str(clash)
            if len({n for n in sizes if isinstance(n, int)} - {1}) > 1:
                raise clash
            result.append(reduce(lambda a, b: self._broadcast(a, b, message), sizes))
        return tuple(result)

    def _broadcast(self, a: Size, b: Size, message: str) -> Size:
        # The side that decides the result goes first.
        if (
            a == 1
            or (isinstance(b, int) and b != 1)
            or _is_capped(a, b)
            or (_may_be_one(a) and not _may_be_one(b))
        ):
            a, b = b, a
        if b == 1 or self.are_equal(a, b):
            return a
        if _is_capped(b, a):  # each is 1 only if the other is
            self.require_equal(a, b, message)
            return a
        if not _may_be_one(a):
            self.require((term(b) == a) | (term(b) == 1), message)
            return a
        stretched = self.facts.stretched
        parts = stretched.get(a, frozenset([a])) | stretched.get(b, frozenset([b]))
        found = next((n for n, held in stretched.items() if held == parts), None)
        if found is None:
            self.require((term(a) == b) | (term(a) == 1) | (term(b) == 1), message)
            like = max(a, b, key=typical)
            found = self.size_of(te.select(term(a) == 1, b, a), f"broadcast({a}, {b})", like=like)
            if found not in (a, b):
                stretched[found] = parts
        return found

    def _require_narrow(self, n: Index) -> None:
        if n.terms:
            self.require((term(n) < 2**31) & (term(n) >= -(2**31)), f"the size {n} does not fit in int32.")


def term(n: Size) -> Term:
    """A size as something that can be compared."""
    return Term(index(n))


def _is_capped(a: Size, b: Size) -> bool:
    """Whether `a` is min(b, a number above 1), as when a table of positions is cut to a sequence."""
    if not (isinstance(a, Compound) and a.kind == "min" and isinstance(b, Index) and b in a.parts):
        return False
    return any(part is not b and part.range[0] > 1 for part in a.parts)


def _may_be_one(n: Size) -> bool:
    """An image that was upsampled has an even size, so it is never the side that is stretched."""
    if isinstance(n, int):
        return n == 1
    return (1 - n.offset) % math.gcd(*n.terms.values()) == 0
