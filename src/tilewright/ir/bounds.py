"""Interval analysis: symbolic bounds of an index over its loop variables' ranges, and proofs from them."""

import itertools
import math
from collections.abc import Container
from functools import lru_cache, reduce
from random import Random

from tilewright.ir.index import (
    Atom,
    Clamped,
    Compound,
    Index,
    Size,
    Var,
    index,
    index_at,
    maximum,
    minimum,
    total,
)

_TRIED = 256  # points, for an index whose bounds may not be reached


def lowest(value: Size, keep: Container[Var] = ()) -> Index:
    """A lower bound that mentions only symbolic sizes and the variables in `keep`."""
    return _bound(index(value), keep, upper=False)


def highest(value: Size, keep: Container[Var] = ()) -> Index:
    """An upper bound that mentions only symbolic sizes and the variables in `keep`."""
    return _bound(index(value), keep, upper=True)


@lru_cache(maxsize=4096)
def never_negative(value: Size) -> bool:
    """True only if that can be proved."""
    value = index(value)
    if value.range[0] >= 0:
        return True
    if not any(isinstance(v, Var) and (v.extent is None or v.extent.terms) for v in value.free):
        return False  # with no symbolic size, the range has said all that there is to know
    low = lowest(value)
    return low.range[0] >= 0 or _holds_without_rounding(low)


def _holds_without_rounding(value: Index) -> bool:
    """d * (x // d) is from x - d + 1 to x. That relates the sizes of an image before and after a stride."""
    divisors = {
        atom: d
        for atom in value.terms
        if isinstance(atom, Compound) and atom.kind == "div" and (d := atom.parts[1].constant)
    }
    common = math.lcm(*divisors.values())
    parts = [(value, common)]
    for atom, d in divisors.items():
        scale = value.terms[atom] * common
        worst = atom.parts[0] - (d - 1) if scale > 0 else atom.parts[0]
        parts += [(atom, -scale), (worst, scale // d)]
    return bool(divisors) and total(parts).range[0] > -common


def within(value: Size, start: Size, stop: Size) -> bool:
    """Whether start <= value < stop can be proved."""
    return never_negative(index(value) - start) and never_negative(index(stop) - 1 - value)


def remainders(value: Index, divisor: int) -> set[int] | None:
    """Every value that `value % divisor` can take, or None if they are not a known few."""
    for atom, scale in value.terms.items():
        if cases := value.cases(atom):
            a, b = remainders(cases[1], divisor), remainders(cases[2], divisor)
            return None if a is None or b is None else a | b
        if scale % divisor and not any(value.cases(other) for other in value.terms):
            return None
    return {value.offset % divisor}


def _bound(value: Index, keep: Container[Var], upper: bool) -> Index:
    # An extent mentions only older variables, so the newest goes first and what it brings in cancels.
    value = _eliminate(value, None, upper)
    while loose := [v for v in value.free if isinstance(v, Var) and v.extent is not None and v not in keep]:
        value = _eliminate(value, max(loose, key=lambda v: v.serial), upper)
    return value


def _moves(value: Index, var: Var | None) -> bool:
    """Whether the value changes with `var` or, for None, with data."""
    return value.reads if var is None else var in value.free


def _eliminate(value: Index, var: Var | None, upper: bool) -> Index:
    """A bound that does not mention `var` or, for None, data."""
    moving = {a: c for a, c in value.terms.items() if _moves(a, var)}
    if len(moving) > 1:
        for atom in moving:
            if cases := value.cases(atom):
                pick = minimum if cases[0] else maximum
                return pick(_eliminate(cases[1], var, upper), _eliminate(cases[2], var, upper))
        if (merged := _merge_quotients(value, moving, upper)) is not None:
            return _eliminate(merged, var, upper)
    ends = [(_eliminate_atom(a, var, upper == (c > 0)), c) for a, c in moving.items()]
    return total([(value, 1), *((a, -c) for a, c in moving.items()), *ends]) if moving else value


def _merge_quotients(value: Index, moving: dict[Atom, int], upper: bool) -> Index | None:
    """a // d - b // d lies between the floor and the ceiling of (a - b) / d."""
    quotients = [(a, c) for a, c in moving.items() if isinstance(a, Compound) and a.kind == "div"]
    for a, scale in quotients:
        for b, other in quotients:
            if scale > 0 and other == -scale and a.parts[1] is b.parts[1]:
                gap, divisor = a.parts[0] - b.parts[0], a.parts[1]
                if not gap.terms:
                    return value + ((gap + (divisor - 1 if upper else 0)) // divisor - a + b) * scale
    return None


def _eliminate_atom(atom: Atom, var: Var | None, upper: bool) -> Index:
    if isinstance(atom, Var | Clamped):
        assert atom.extent is not None
        return atom.extent - 1 if upper else index(0)
    assert isinstance(atom, Compound)
    first, second = atom.parts[:2]
    match atom.kind:
        case "min" | "max":
            pick = minimum if atom.kind == "min" else maximum
            return pick(_eliminate(first, var, upper), _eliminate(second, var, upper))
        case "mod":
            return _eliminate(second, var, True) - 1 if upper else index(0)
        case "div" if not _moves(second, var):
            return _eliminate(first, var, upper) // second
        case "div":  # the divisor is at least 1
            end = _eliminate(first, var, upper)
            return maximum(end, 0) if upper else minimum(end, 0)
    corners = [index(1)]
    for part in atom.parts:
        ends = dict.fromkeys((_eliminate(part, var, False), _eliminate(part, var, True)))
        corners = [corner * end for corner in corners for end in ends]
    if all(part.range[0] >= 0 for part in atom.parts) and (upper or not corners[0].terms):
        return corners[-1] if upper else maximum(corners[0], 0)
    return reduce(maximum if upper else minimum, corners)


def out_of_bounds(at: Index, extent: Size) -> str:
    """Words for an error that say how the index leaves [0, extent), or "" if that cannot be proved."""
    axes = [v for v in at.free if isinstance(v, Var) and v.extent is not None]
    if within(at, 0, extent) or any(axis.size == 0 for axis in axes):
        return ""
    if never_negative(at - extent) or never_negative(-1 - at):
        return "is always"
    reached = [lowest(at), highest(at)]
    if not all(isinstance(atom, Var) for atom in at.terms):
        random, axes = Random(0), sorted(axes, key=lambda axis: axis.serial)
        corners = itertools.islice(itertools.product(*((0, axis.size - 1) for axis in axes)), _TRIED)
        inner = (
            [random.randrange(n) if isinstance(n := a.size, int) else 0 for a in axes] for _ in range(_TRIED)
        )
        reached = [index_at(at, dict(zip(axes, map(index, point)))) for point in (*corners, *inner)]
    outside = [value for value in reached if never_negative(value - extent) or never_negative(-1 - value)]
    return f"reaches {outside[0]}," if outside else ""
