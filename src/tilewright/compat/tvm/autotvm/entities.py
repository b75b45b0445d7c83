"""The values that a template's knobs take, and the lists that they are taken from."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compat.tvm.expression import IterVar
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Operation, Tensor
from tilewright.errors import InputError, ScheduleError, UnsupportedError

_ANNOTATIONS = {"try": "none", "none": "none", "unroll": "unroll", "vec": "vec"}


@dataclass(frozen=True)
class OtherOptionEntity:
    val: Any

    def __repr__(self) -> str:
        return str(self.val)


@dataclass(frozen=True)
class SplitEntity:
    """`size` goes from the outermost loop in. Its first is -1 where that loop takes what is left."""

    size: Sequence[int]

    def apply(self, sch: Schedule, op: Tensor | Operation, axis: IterVar) -> list[IterVar]:
        inner: list[IterVar] = []
        for factor in self.size[:0:-1]:
            axis, piece = sch[op].split(axis, factor)
            inner.insert(0, piece)
        return [axis, *inner]

    def __repr__(self) -> str:
        return str(list(self.size))


@dataclass(frozen=True)
class ReorderEntity:
    perm: Sequence[int]

    def apply(self, sch: Schedule, op: Tensor | Operation, axes: Sequence[IterVar]) -> list[IterVar]:
        order = [axes[position] for position in self.perm if position < len(axes)]
        sch[op].reorder(*order)
        return order

    def __repr__(self) -> str:
        return str(list(self.perm))


@dataclass(frozen=True)
class AnnotateEntity:
    anns: Sequence[str]

    def apply(
        self,
        sch: Schedule,
        op: Tensor | Operation,
        axes: Sequence[IterVar],
        axis_lens: Sequence[int] = (),
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: object = None,
    ) -> Sequence[IterVar]:
        for axis, annotation, length in zip(axes, self.anns, axis_lens or [int(a.dom.extent) for a in axes]):
            if annotation == "unroll":
                if max_unroll and length > max_unroll:
                    raise ScheduleError(f"{axis} has {length} steps, and max_unroll is {max_unroll}.")
                sch[op].unroll(axis)
            elif annotation == "vec":
                if vec_size and length not in vec_size:
                    raise ScheduleError(f"{axis} has {length} steps, and vec_size allows {list(vec_size)}.")
                sch[op].vectorize(axis)
        return axes

    def __repr__(self) -> str:
        return str(list(self.anns))


def splits(
    length: int,
    ideal: Callable[[int], Sequence[int]],
    policy: str,
    num_outputs: int = 0,
    max_factor: float = math.inf,
    filter: Callable[[SplitEntity], object] = lambda _: True,
    no_tail: bool | None = None,
    candidate: Sequence[Sequence[int]] = (),
) -> list[SplitEntity]:
    """The first is the default, so those nearest to the `ideal(count)` inner loops come first."""
    if policy == "candidate":
        return [entity for size in candidate if filter(entity := SplitEntity(list(size)))]
    divisors = {d for n in range(1, math.isqrt(length) + 1) if length % n == 0 for d in (n, length // n)}
    powers = {2**bits for bits in range(length.bit_length())}
    policies = {"factors": divisors, "power2": powers, "verbose": divisors | powers}
    if policy not in policies:
        raise InputError(
            f"{policy!r} is no policy for a split. Choose from: {', '.join(policies)}, candidate."
        )
    if num_outputs < 1:
        raise InputError("define_split needs num_outputs, the number of loops to make.")
    exact = policy == "factors" if no_tail is None else no_tail
    factors = sorted(factor for factor in policies[policy] if factor <= max_factor)
    found: list[list[int]] = [[]]
    for _ in range(num_outputs - 1):
        longer = ([*size, factor] for size in found for factor in factors)
        found = [s for s in longer if (length % math.prod(s) == 0 if exact else math.prod(s) <= length)]
    best = ideal(num_outputs - 1)
    found.sort(key=lambda s: sum(abs(math.log(n / m)) * (d + 1) for d, (n, m) in enumerate(zip(s, best))))
    return [entity for size in found if filter(entity := SplitEntity([-1, *size]))]


def orders(
    axes: Sequence[object],
    policy: str,
    interval: Sequence[int] = (0, 0),
    candidate: Sequence[Sequence[object]] = (),
    **_: object,
) -> list[ReorderEntity]:
    if policy == "candidate":
        return [ReorderEntity([axes.index(axis) for axis in order]) for order in candidate]
    spans = {"identity": (0, 0), "all": (0, len(axes)), "interval_all": interval}
    if policy not in spans:
        raise UnsupportedError(
            f"the reorder policy {policy!r} is not supported. List the orders as candidates."
        )
    begin, end = spans[policy]
    middles = itertools.permutations(range(begin, end))
    return [ReorderEntity([*range(begin), *middle, *range(end, len(axes))]) for middle in middles]


def annotations(count: int, policy: str) -> list[AnnotateEntity]:
    if not _ANNOTATIONS.keys() >= set(words := policy.split("_")):
        raise UnsupportedError(f"the annotation policy {policy!r} is not supported. Try 'try_unroll_vec'.")
    points = itertools.product([_ANNOTATIONS[word] for word in words], repeat=count)
    return [AnnotateEntity(point) for point in points if point.count("vec") <= 1]
