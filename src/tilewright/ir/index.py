"""Index arithmetic: a canonical linear form over atoms, each with a known range.

An atom is a variable, or the floor quotient, remainder, minimum, maximum or product of indices.
Shapes use the same form, so any dimension can be symbolic, which gives dynamic shapes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias, cast

from tilewright.errors import ExpressionError
from tilewright.ir.node import Expr, substitute

Range: TypeAlias = tuple[float, float]  # whole numbers, or an infinity
_serials = itertools.count()
_remembered = lru_cache(maxsize=8192)  # lowering asks the same of the same few indices, over and over
_MOST_FORKS = 4  # each one doubles the work of a bound by cases; past this, a looser bound will do


class Index(Expr):
    """`offset` plus a sum of atoms times whole coefficients."""

    dtype = "int64"
    scales: tuple[int, ...]
    offset: int = 0

    @cached_property
    def terms(self) -> dict[Atom, int]:
        return dict(zip(cast("tuple[Atom, ...]", self.args), self.scales))

    @property
    def constant(self) -> int | None:
        return None if self.terms else self.offset

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Orders indices by structure, so that printed code is the same on every run."""
        return ("sum", tuple((a.key, c) for a, c in self.terms.items()), self.offset)

    @cached_property
    def range(self) -> Range:
        """The least and the greatest value, both included."""
        low: float = self.offset
        high: float = self.offset
        for atom, scale in self.terms.items():
            if len(self.terms) > 1 and (cases := self.cases(atom)):
                pick = min if cases[0] else max
                return pick(cases[1].range[0], cases[2].range[0]), pick(cases[1].range[1], cases[2].range[1])
            first, last = atom.range if scale > 0 else atom.range[::-1]
            low += scale * first
            high += scale * last
        return low, high

    @cached_property
    def forks(self) -> int:
        """How many minima and maxima the index holds."""
        compounds = [atom for atom in self.terms if isinstance(atom, Compound)]
        return sum((c.kind in ("min", "max")) + sum(part.forks for part in c.parts) for c in compounds)

    @cached_property
    def reads(self) -> bool:
        """Whether the index depends on data."""
        return isinstance(self, Clamped) or any(arg.reads for arg in _indices(self.args))

    def cases(self, atom: Atom) -> tuple[bool, Index, Index] | None:
        """If `atom` is a minimum or maximum, this sum as (is a minimum?, one side, the other side)."""
        if not isinstance(atom, Compound) or atom.kind not in ("min", "max") or self.forks > _MOST_FORKS:
            return None
        scale = self.terms[atom]
        a, b = (total([(self, 1), (atom, -scale), (side, scale)]) for side in atom.parts)
        return (atom.kind == "min") == (scale > 0), a, b

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return total(zip(_indices(args), self.scales), self.offset)

    def __add__(self, other: Size) -> Index:
        return _add(self, index(other), 1) if isinstance(other, (int, Index)) else NotImplemented

    def __sub__(self, other: Size) -> Index:
        return _add(self, index(other), -1) if isinstance(other, (int, Index)) else NotImplemented

    def __mul__(self, other: Size) -> Index:
        return _multiply(self, index(other)) if isinstance(other, (int, Index)) else self._not_a_term(other)

    def __floordiv__(self, other: Size) -> Index:
        return _divide(self, index(other))[0] if isinstance(other, (int, Index)) else NotImplemented

    def __mod__(self, other: Size) -> Index:
        return _divide(self, index(other))[1] if isinstance(other, (int, Index)) else NotImplemented

    def __radd__(self, other: int) -> Index:
        return self + other

    def __rmul__(self, other: int) -> Index:
        return self * other

    def __rsub__(self, other: int) -> Index:
        return index(other) - self

    def __rfloordiv__(self, other: int) -> Index:
        return index(other) // self

    def __rmod__(self, other: int) -> Index:
        return index(other) % self

    def _not_a_term(self, other: object) -> Index:
        if not isinstance(other, int | float | Index):
            return cast(Index, NotImplemented)
        raise ExpressionError(f"`{self}` is a size. For that in a formula, use te.const(size, dtype).")

    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = _not_a_term

    def __neg__(self) -> Index:
        return self * -1


Size: TypeAlias = int | Index


class Atom(Index):
    @cached_property
    def terms(self) -> dict[Atom, int]:
        return {self: 1}


class Var(Atom):
    """A loop variable in [0, extent) or, with no extent, a symbolic dimension from `least` up.

    Cost models take a symbolic dimension to be `typical`.
    """

    def __init__(self, name: str, extent: Size | None = None, least: float = 1, typical: int = 64) -> None:
        self.name, self.typical = name, typical
        self.extent = None if extent is None else index(extent)
        self.serial = next(_serials)
        self.free = frozenset([self])
        self.key = ("var", self.serial)
        self.range = (least, math.inf) if self.extent is None else (0, max(self.extent.range[1] - 1, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        """It keeps its place in the order of terms."""
        arguments = self.name, self.extent, self.range[0], self.typical
        return Var, arguments, {"serial": self.serial, "key": self.key}

    @property
    def size(self) -> Size:
        assert self.extent is not None, f"{self.name} is a size, not a loop variable"
        return size(self.extent)


class Compound(Atom):
    """`div`, `mod`, `min`, `max` or `mul` of its parts. A divisor is always positive."""

    kind: str

    @cached_property
    def parts(self) -> tuple[Index, ...]:
        return _indices(self.args)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return (self.kind, tuple(p.key for p in self.parts))

    @cached_property
    def range(self) -> Range:
        (a, b), (c, d) = self.parts[0].range, self.parts[1].range
        match self.kind:
            case "min":
                return min(a, c), min(b, d)
            case "max":
                return max(a, c), max(b, d)
            case "mod":
                return 0, min(d - 1, b) if a >= 0 else d - 1
            case "div":
                corners = [_floor_ratio(x, max(y, 1)) for x in (a, b) for y in (c, d)]
                return min(corners), max(corners)
        return reduce(_range_product, (p.range for p in self.parts))

    @cached_property
    def whole(self) -> Index:
        """For a remainder, the part of the dividend that it leaves out."""
        value, divisor = self.parts
        return value // divisor * divisor

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return reduce(_COMBINE[self.kind], _indices(args))


class Clamped(Atom):
    """An int64 value that depends on data, forced into [0, extent) so that it is a safe index."""

    @property
    def extent(self) -> Index:
        return _indices(self.args[1:])[0]

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return ("clamped", next(_serials))

    @cached_property
    def range(self) -> Range:
        return 0, self.extent.range[1] - 1

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return clamped(args[0], _indices(args[1:])[0])


def index(value: Size) -> Index:
    return value if isinstance(value, Index) else _number(int(value))


@_remembered
def _number(value: int) -> Index:
    return Index.intern("int64", (), scales=(), offset=value)


def size(value: Size) -> Size:
    """The form that shapes hold: a plain int wherever the value is known."""
    if isinstance(value, Index):
        return value if value.terms else value.offset
    return int(value)


def known(value: Size) -> int:
    """A size that must not be symbolic here."""
    plain = size(value)
    if not isinstance(plain, int):
        raise ExpressionError(f"the size `{value}` must be known at compile time.")
    return plain


def index_at(value: Size, values: Mapping[Expr, Expr]) -> Index:
    """As `substitute`, for an index whose variables are replaced by indices."""
    found = substitute(index(value), values)
    assert isinstance(found, Index)
    return found


def resolve(value: Size, sizes: Mapping[Var, int]) -> int:
    """A symbolic size at the given values of its symbols."""
    return known(index_at(value, {var: index(n) for var, n in sizes.items()}))


def symbols(*exprs: Size | Expr) -> list[Var]:
    """The symbolic sizes that some expressions mention, oldest first."""
    free = {v for x in exprs if isinstance(x, Expr) for v in x.free}
    return sorted((v for v in free if isinstance(v, Var) and v.extent is None), key=lambda var: var.serial)


def is_moving(value: Index) -> bool:
    """Whether it depends on a loop, and not on symbolic sizes alone."""
    return len(value.free) > len(symbols(value))


def name_of(value: Size) -> str:
    """A symbol's own name, which a formula may have to quote, or else the formula."""
    return value.name if isinstance(value, Var) else str(value)


def typical(value: Size) -> int:
    """A size at the typical values of its symbols."""
    return resolve(value, {var: var.typical for var in symbols(value)}) if isinstance(value, Index) else value


def product(sizes: Iterable[Size]) -> Size:
    return size(math.prod(map(size, sizes)))


def ceil_div(a: Size, b: Size) -> Size:
    top, bottom = size(a), size(b)
    if isinstance(top, int) and isinstance(bottom, int):
        return -(-top // bottom)
    return size((index(a) + b - 1) // b)


def is_aligned_run(offset: Index, var: Var) -> bool:
    """Whether the steps of `var` are at adjacent offsets, from a multiple of their number."""
    first, width = offset - var, known(var.size)
    return var not in first.free and not any(n % width for n in (first.offset, *first.terms.values()))


def clamped(value: Expr, extent: Size) -> Index:
    if isinstance(value, Index):
        return maximum(minimum(value, extent - 1), 0)
    return Clamped.intern("int64", (value, index(extent)))


def minimum(a: Size, b: Size) -> Index:
    return _extreme("min", index(a), index(b))


def maximum(a: Size, b: Size) -> Index:
    return _extreme("max", index(a), index(b))


def total(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of each index times its coefficient, in canonical form."""
    terms: dict[Atom, int] = {}
    for part, scale in parts:
        offset += part.offset * scale
        for atom, inner in part.terms.items():
            terms[atom] = terms.get(atom, 0) + inner * scale
    kept = [term for term in terms.items() if term[1]]
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    if len(kept) > 1:
        if (joined := _join_digits(dict(kept), offset)) is not None:
            return joined
        kept.sort(key=lambda term: term[0].key)
    atoms, scales = zip(*kept) if kept else ((), ())
    return Index.intern("int64", atoms, scales=scales, offset=offset)


@_remembered
def _add(a: Index, b: Index, scale: int) -> Index:
    return total([(a, 1), (b, scale)])


def _join_digits(terms: dict[Atom, int], offset: int) -> Index | None:
    """Undo a split: d * (x // d) + x % d is x."""
    for atom, scale in terms.items():
        if not isinstance(atom, Compound):
            continue
        for digit in (factors := _factors(atom)):  # the other factors are a symbolic stride
            if not (isinstance(digit, Compound) and digit.kind == "mod"):
                continue
            whole, value = digit.whole, digit.parts[0]
            if len(factors) > 1:
                stride = _monomial([x for i, x in enumerate(factors) if i != factors.index(digit)])
                whole, value = whole * stride, value * stride
            if whole.terms and all(terms.get(a) == c * scale for a, c in whole.terms.items()):
                undone = [(atom, -scale), (whole, -scale), (value, scale)]
                return total([*terms.items(), *undone], offset)
    return None


def _indices(args: tuple[Expr, ...]) -> tuple[Index, ...]:
    for arg in args:
        assert isinstance(arg, Index), "an index can only be replaced by an index"
    return cast("tuple[Index, ...]", args)


def _compound(kind: str, *parts: Index) -> Index:
    return Compound.intern("int64", parts, kind=kind)


def _floor_ratio(a: float, b: float) -> float:
    if math.isinf(a):
        return a
    return (0 if a >= 0 else -1) if math.isinf(b) else a // b


def _range_product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@_remembered
def _extreme(kind: str, a: Index, b: Index) -> Index:
    low, high = (a - b).range
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (kind == "min") else b
    return _compound(kind, *sorted((a, b), key=lambda part: part.key))


def _factors(atom: Atom) -> list[Index]:
    return list(atom.parts) if isinstance(atom, Compound) and atom.kind == "mul" else [atom]


def _monomial(factors: list[Index]) -> Index:
    if len(factors) < 2:
        return factors[0] if factors else index(1)
    return _compound("mul", *sorted(factors, key=lambda part: part.key))


@_remembered
def _multiply(a: Index, b: Index) -> Index:
    crossed = [
        (_monomial(_factors(x) + _factors(y)), p * q) for x, p in a.terms.items() for y, q in b.terms.items()
    ]
    return total([*crossed, (a, b.offset), (b, a.offset)], -a.offset * b.offset)


@_remembered
def _divide(a: Index, divisor: Index) -> tuple[Index, Index]:
    """The floor quotient and the remainder."""
    if divisor.terms:
        return _divide_by_symbol(a, divisor)
    d = divisor.offset
    if d < 1:
        raise ExpressionError(f"the size `{a}` can only be divided by a number above 0, not by {d}.")
    if d == 1 or not a.terms:
        return (a if d == 1 else index(a.offset // d)), index(a.offset % d)
    quotient = total([(atom, c // d) for atom, c in a.terms.items() if c % d == 0], a.offset // d)
    rest = total([(atom, c) for atom, c in a.terms.items() if c % d], a.offset % d)
    low, high = (_floor_ratio(end, d) for end in rest.range)
    if low == high:
        return quotient + int(low), rest - int(low) * d
    # Low digits that cannot carry into a common factor of the high ones stay out of the division.
    for factor in sorted({math.gcd(c, d) for c in rest.terms.values()} - {1}, reverse=True):
        small = total([(atom, c) for atom, c in rest.terms.items() if c % factor], rest.offset % factor)
        if small.range[0] >= 0 and small.range[1] < factor:
            q, r = _divide((rest - small) // factor, index(d // factor))
            return quotient + q, r * factor + small
    whole, remainder = _compound("div", rest, divisor), _compound("mod", rest, divisor)
    (atom, scale), *others = rest.terms.items()
    if isinstance(atom, Compound) and scale == 1 and not others and atom.kind in ("div", "mod"):
        inner, by = atom.parts
        if atom.kind == "div":
            whole = (inner + by * rest.offset) // (by * d)
        elif not by.terms and by.offset % d == 0:
            remainder = (inner + rest.offset) % d
    return quotient + whole, remainder


def _divide_by_symbol(a: Index, divisor: Index) -> tuple[Index, Index]:
    quotient = index(int(a is divisor))
    if len(divisor.terms) == 1 and not divisor.offset:
        ((by, by_scale),) = divisor.terms.items()
        multiples = []
        for atom, scale in a.terms.items():
            factors, needed = _factors(atom), _factors(by)
            if scale % by_scale == 0 and all(factors.count(f) >= needed.count(f) for f in needed):
                for factor in needed:
                    factors.remove(factor)
                multiples.append((_monomial(factors), scale // by_scale))
        quotient = total(multiples)
    rest = a - quotient * divisor
    if rest.constant == -1:
        return quotient - 1, divisor - 1
    if rest.constant == 0 or (isinstance(rest, Var) and rest.extent is divisor):
        return quotient, rest
    return quotient + _compound("div", rest, divisor), _compound("mod", rest, divisor)


def _positive(divisor: Index) -> Index:
    """A substituted extent may be that of an empty loop, whose body never runs."""
    return divisor if divisor.terms else index(max(divisor.offset, 1))


_COMBINE: dict[str, Callable[[Index, Index], Index]] = {
    "div": lambda a, b: a // _positive(b),
    "mod": lambda a, b: a % _positive(b),
    "min": minimum,
    "max": maximum,
    "mul": _multiply,
}
