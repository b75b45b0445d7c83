"""Index arithmetic and its bounds, against the same arithmetic on plain numbers."""

import operator
from random import Random

import numpy as np
import pytest

from tilewright.ir.bounds import highest, lowest, never_negative, remainders, within
from tilewright.ir.expr import FALSE, TRUE, op
from tilewright.ir.index import Compound, Var, ceil_div, index, maximum, minimum, resolve

KINDS = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum, "mul": np.multiply}


class Case:
    """Random indices over a symbol and three loops, each with its true value at every point."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.symbol, self.size = Var("n"), random.choice((1, 2, 7))
        extents = [random.choice((2, 3, 4, 8, 13)) for _ in range(3)]
        self.loops = [Var(name, n) for name, n in zip("ijk", extents)]
        if seed % 2:
            self.loops[0], extents[0] = Var("i", self.symbol), self.size
        self.points = dict(zip(self.loops, np.indices(extents)))
        self.points[self.symbol] = np.full(extents, self.size)
        self.leaves = [*self.loops, *[self.symbol] * (seed % 2)]

    def make(self, depth=4):
        random = self.random
        if depth == 0 or random.random() < 0.1:
            var, scale = random.choice(self.leaves), random.choice((1, 1, 1, 2, 4, 6, -1, -4))
            shift = random.choice((0, 0, 1, 4, -3))
            return var * scale + shift, self.points[var] * scale + shift
        a, x = self.make(depth - 1)
        kind = random.choice((*"++-//%%", "*", "min", "max"))
        if kind in "/%":
            divide, by = operator.floordiv if kind == "/" else operator.mod, random.choice((2, 3, 4, 8, 12))
            if self.symbol in self.leaves and random.random() < 0.3:
                return divide(a, self.symbol), divide(x, self.size)
            return divide(a, by), divide(x, by)
        b, y = self.make(0 if kind == "*" else random.randrange(depth))
        if kind in KINDS:
            return (minimum if kind == "min" else maximum)(a, b), KINDS[kind](x, y)
        combine = {"+": operator.add, "-": operator.sub, "*": operator.mul}[kind]
        return combine(a, b), combine(x, y)

    def values(self, at):
        if isinstance(at, Var):
            return self.points[at]
        if isinstance(at, Compound):
            first, *rest = map(self.values, at.parts)
            for part in rest:
                first = KINDS[at.kind](first, part)
            return first
        return sum(
            (self.values(a) * c for a, c in at.terms.items()), self.points[self.symbol] * 0 + at.offset
        )


def cases(seed):
    for number in range(25):
        case = Case(seed * 25 + number)
        yield case, *case.make()


@pytest.mark.parametrize("seed", range(12))
def test_simplifying_and_substituting_keep_the_value(seed):
    for case, at, truth in cases(seed):
        assert (case.values(at) == truth).all(), at
        spot = tuple(case.random.randrange(n) for n in truth.shape)
        assert resolve(at, {var: int(values[spot]) for var, values in case.points.items()}) == truth[spot], at


@pytest.mark.parametrize("seed", range(12))
def test_bounds_enclose_every_value(seed):
    for case, at, truth in cases(seed):
        assert at.range[0] <= truth.min() and truth.max() <= at.range[1], at
        for keep in ((), case.loops[:1], case.loops[:2]):
            low, high = lowest(at, keep), highest(at, keep)
            assert low.free | high.free <= {case.symbol, *keep}, at
            assert (case.values(low) <= truth).all() and (truth <= case.values(high)).all(), at


@pytest.mark.parametrize("seed", range(12))
def test_only_true_things_are_proved(seed):
    for case, at, truth in cases(seed):
        assert not never_negative(at - int(truth.min()) - 1), at
        assert not within(at, int(truth.min()), int(truth.max())), at
        found = remainders(at, 4)
        assert found is None or found >= set((truth % 4).flat), at
        other, theirs = case.make(1)
        for name in ("lt", "le", "eq", "ne"):
            if (folded := op(name, at, other)) in (TRUE, FALSE):
                assert (getattr(operator, name)(truth, theirs) == (folded is TRUE)).all(), (name, at, other)


def test_equal_indices_are_one_object():
    i, j = Var("i", 5), Var("j", 4)
    assert i + 2 * j - 3 is j + (i - 3) + j
    assert i - i is index(0)


def test_splitting_and_joining_digits_cancel():
    outer, inner, whole = Var("outer", 5), Var("inner", 4), Var("whole", 23)
    assert (outer * 4 + inner) // 4 is outer
    assert (outer * 4 + inner) % 4 is inner
    assert whole // 4 * 4 + whole % 4 is whole
    assert whole // 2 // 3 is whole // 6


def test_a_symbolic_extent_bounds_its_loop():
    n = Var("n")
    i, tile = Var("i", n), Var("tile", ceil_div(n, 4))
    assert within(i, 0, n) and not within(i + 1, 0, n)
    assert highest(i * 2 + 1) is 2 * n - 1
    assert (tile * n + i) // n is tile


def test_sizes_before_and_after_a_stride_are_related():
    h = Var("h")
    before, after = (h + 3) // 4, (h + 7) // 8
    assert never_negative(before + 1 - 2 * after) and never_negative(2 * after - before)
    assert not never_negative(before - 2 * after) and not never_negative(2 * after - before - 1)
