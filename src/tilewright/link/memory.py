"""Give every intermediate a place, reusing memory as soon as its last reader has run."""

import bisect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tilewright.ir.index import Size

ALIGNMENT = 64
T = TypeVar("T", bound=Hashable)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def plan_arena(steps: Sequence[Sequence[T]], sizes: Mapping[T, int], roomy: int) -> tuple[dict[T, int], int]:
    """Each item's offset, and the arena's size. A step lists the items that it touches.

    If the arena then fits in `roomy` bytes, a tensor reuses only the slot of a dead tensor of the same size.
    Threads then write the same addresses as before, and cache lines do not move between cores, which can
    cost a third of a small model's time.
    """
    plan = _plan(steps, sizes, same_size=True)
    return plan if plan[1] <= roomy else _plan(steps, sizes, same_size=False)


def _plan(steps: Sequence[Sequence[T]], sizes: Mapping[T, int], same_size: bool) -> tuple[dict[T, int], int]:
    last_use = {item: number for number, step in enumerate(steps) for item in step}
    offsets: dict[T, int] = {}
    live: list[tuple[int, int]] = []  # (start, stop), in order
    freed: dict[int, list[int]] = {}  # offsets by size
    top = 0
    for number, step in enumerate(steps):
        items = [item for item in dict.fromkeys(step) if item in sizes]
        for item in items:
            if item not in offsets:
                nbytes = aligned(sizes[item])
                start = (freed.get(nbytes) or [top]).pop() if same_size else _lowest_gap(live, nbytes)
                bisect.insort(live, (start, start + nbytes))
                offsets[item], top = start, max(top, start + nbytes)
        for item in items:
            if last_use[item] == number:
                live.remove((offsets[item], offsets[item] + aligned(sizes[item])))
                freed.setdefault(aligned(sizes[item]), []).append(offsets[item])
    return offsets, top


def plan_buffers(
    steps: Sequence[Sequence[T]], sizes: Mapping[T, int], same_size: bool = False
) -> tuple[dict[T, int], list[int]]:
    """Where buffers are allocated one by one: the number of each item's buffer, and their sizes."""
    last_use = {item: number for number, step in enumerate(steps) for item in step}
    homes: dict[T, int] = {}
    buffers: list[int] = []
    free: list[int] = []
    for number, step in enumerate(steps):
        items = [item for item in dict.fromkeys(step) if item in sizes]
        for item in (item for item in items if item not in homes):
            nbytes = sizes[item]
            if not any(buffers[n] == nbytes or not same_size for n in free):
                free.append(len(buffers))
                buffers.append(nbytes)
            homes[item] = home = min(free, key=lambda n: (buffers[n] < nbytes, abs(buffers[n] - nbytes)))
            free.remove(home)
            buffers[home] = max(buffers[home], nbytes)
        free += [homes[item] for item in items if last_use[item] == number]
    return homes, buffers


def _lowest_gap(live: Sequence[tuple[int, int]], nbytes: int) -> int:
    start = 0
    for begin, end in live:
        if begin - start >= nbytes:
            break
        start = max(start, end)
    return start


@dataclass(frozen=True)
class MemoryPlan:
    """Where a program keeps its values and its kernels' workspaces: in the arena, or in shared buffers."""

    touches: Sequence[Sequence[Hashable]]  # the items in use at each moment, with the call if it is one
    nbytes: Mapping[Hashable, Size]
    offsets: Mapping[Hashable, int]
    buffers: Mapping[Hashable, int]


Planned: TypeAlias = Callable[[MemoryPlan], object]  # hears the plan, for a report
