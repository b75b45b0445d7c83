"""A template's `cfg`: each knob that it defines is one call of the native `choose`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import InputError, ScheduleError, UnsupportedError
from tilewright.compat.tvm.expression import IterVar
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.native import Choices, Choose, Chooser
from tilewright.compat.tvm.target import Target
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Operation, Tensor

_ANNOTATIONS = {"try": "none", "none": "none", "unroll": "unroll", "vec": "vec"}

__all__ = ["AnnotateEntity", "ConfigSpace", "OtherOptionEntity", "ReorderEntity", "SplitEntity"]

# A microkernel's width along the axis that is contiguous, and its size along any other.
_WIDTH, _HEIGHT = 16, 4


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
        return [entity for entity in map(SplitEntity, map(list, candidate)) if filter(entity)]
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
    # By the distance from the ideal, in which inner loops weigh more.
    found.sort(key=lambda s: sum(abs(math.log(n / m)) * (d + 1) for d, (n, m) in enumerate(zip(s, best))))
    entities = (SplitEntity([-1, *size]) for size in found)
    return [entity for entity in entities if filter(entity)]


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


def annotate_entities(count: int, policy: str) -> list[AnnotateEntity]:
    words = policy.split("_")
    if any(word not in _ANNOTATIONS for word in words):
        raise UnsupportedError(f"the annotation policy {policy!r} is not supported. Try 'try_unroll_vec'.")
    points = itertools.product([_ANNOTATIONS[word] for word in words], repeat=count)
    return [AnnotateEntity(point) for point in points if point.count("vec") <= 1]


@dataclass(frozen=True, eq=False)
class VirtualAxis:
    """Stands for a loop while knobs are defined. Those that a split returns have no one length."""

    length: int | None = None
    innermost: int = 8
    reduces: bool = False

    def ideal(self, count: int) -> Sequence[int]:
        """The extents of a split's inner loops. On a GPU, the last two are threads and their steps."""
        target = Target.current()
        if not (target and "gpu" in target.keys):
            return [*[4] * (count - 1), self.innermost]
        if self.reduces:
            return [*[2] * (count - 1), 4]
        return [*[1] * (count - 2), 8, 2] if count > 1 else [32]


class ConfigSpace:
    """Both the space, which is every knob's options, and the one point in it that `choose` takes."""

    def __init__(self, choose: Choose | None = None, is_fallback: bool = False) -> None:
        self._choose, self.is_fallback, self.flop = choose or Chooser(), is_fallback, 0.0
        self.space_map: dict[str, Sequence[Any]] = {}
        self._entities: dict[str, Any] = {}

    @staticmethod
    def axis(var: int | IterVar | VirtualAxis) -> VirtualAxis:
        if isinstance(var, IterVar):
            length = var.dom.extent if isinstance(var.dom.extent, int) else None
            return VirtualAxis(length, _WIDTH if var.last and not var.reduces else _HEIGHT, var.reduces)
        return var if isinstance(var, VirtualAxis) else VirtualAxis(int(var))

    @staticmethod
    def reduce_axis(var: int | IterVar | VirtualAxis) -> VirtualAxis:
        return VirtualAxis(ConfigSpace.axis(var).length, _HEIGHT, reduces=True)

    def define_knob(self, name: str, candidate: Sequence[Any]) -> None:
        self._define(name, [OtherOptionEntity(value) for value in candidate])

    def define_split(
        self, name: str, axis: int | IterVar | VirtualAxis, policy: str = "factors", **options: Any
    ) -> list[VirtualAxis]:
        whole = self.axis(axis)
        if not whole.length:
            raise InputError(
                f"the knob {name!r} splits an axis of no fixed length. Give the length as an int."
            )
        self._define(name, splits(int(whole.length), whole.ideal, policy, **options))
        return [VirtualAxis() for _ in self[name].size]

    def define_reorder(
        self, name: str, axes: Sequence[object], policy: str, **options: Any
    ) -> list[VirtualAxis]:
        self._define(name, orders(axes, policy, **options))
        return [VirtualAxis() for _ in axes]

    def define_annotate(self, name: str, axes: Sequence[object], policy: str) -> list[VirtualAxis]:
        self._define(name, annotate_entities(len(axes), policy))
        return [VirtualAxis() for _ in axes]

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """The option with the largest inner factors that are within the limits. -1 is no limit."""
        options = self.space_map[name]
        within = [o for o in options if all(not 0 < most < n for n, most in zip(o.size, constraints))]
        self[name] = max(within or options[:1], key=lambda option: option.size[::-1])

    def add_flop(self, flop: float) -> None:
        self.flop += float(flop)

    def raise_error(self, msg: str) -> None:
        """The tuner skips this point."""
        raise ScheduleError(f"the template refuses {self}: {msg}")

    def valid(self) -> bool:
        return True

    @property
    def choices(self) -> Choices:
        return {name: _spelt(entity) for name, entity in self._entities.items()}

    def get(self, index: int) -> ConfigSpace:
        """The point of that number, with the first knob changing fastest."""
        if not 0 <= index < len(self):
            raise IndexError(f"the space has {len(self)} points, so none has the number {index}.")
        point = ConfigSpace()
        point.space_map = self.space_map
        for name, options in self.space_map.items():
            index, position = divmod(index, len(options))
            point[name] = options[position]
        return point

    def __len__(self) -> int:
        return math.prod(map(len, self.space_map.values()))

    def __getitem__(self, name: str) -> Any:
        if name not in self._entities:
            raise InputError(f"there is no knob {name!r}. Those defined are: {', '.join(self._entities)}.")
        return self._entities[name]

    def __setitem__(self, name: str, entity: object) -> None:
        self._entities[name] = entity

    def __iter__(self) -> Iterator[str]:
        return iter(self._entities)

    def __getattr__(self, name: str) -> Any:
        absent("autotvm.ConfigSpace", name, "Define splits and knobs, and refuse a point with raise_error.")

    def __repr__(self) -> str:
        knobs = [f"{n}={e} (of {len(self.space_map.get(n, [e]))})" for n, e in self._entities.items()]
        return f"ConfigSpace(len={len(self)}, {', '.join(knobs)})"

    def _define(self, name: str, options: Sequence[Any]) -> None:
        self.space_map[name] = options
        if name not in self._entities:  # a fallback may have set it first
            by_spelling = {_spelt(option): option for option in options}
            self._entities[name] = by_spelling[self._choose(name, by_spelling)]


def _spelt(entity: object) -> int | str:
    """As a record keeps it. An int stays one, so that the nearest is taken once it is no longer offered."""
    value = entity.val if isinstance(entity, OtherOptionEntity) else entity
    return int(value) if isinstance(value, int) else str(value)


__getattr__ = lacking(__name__)
