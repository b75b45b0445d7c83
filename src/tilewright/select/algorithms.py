"""Other mathematics for a group's main computation, to be chosen among by cost or by measurement."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from tilewright.graph.graph import Node
from tilewright.graph.group import FusionGroup
from tilewright.select.winograd import Restated, integer_winograd_variants, paired_variants, winograd_variants
from tilewright.target import Cpu, Device, Gpu

DIRECT = "direct"  # the operator as it is defined, which is always on offer

Algorithms: TypeAlias = Callable[[Node, Any], Iterable[Restated]]  # for a main computation and a device


def cpu_algorithms(main: Node, cpu: Cpu) -> Iterator[Restated]:
    yield from winograd_variants(main, any_window=True, pairs=cpu.has_spare_adders)
    yield from integer_winograd_variants(main)
    if cpu.has_spare_adders:
        yield from paired_variants(main)


def gpu_algorithms(main: Node, gpu: Gpu) -> Iterator[Restated]:
    yield from winograd_variants(main, any_window=False, pairs=False)
    yield from integer_winograd_variants(main)


def variants(group: FusionGroup, algorithms: Algorithms, device: Device) -> dict[str, FusionGroup]:
    """The group under each algorithm that applies to it, by name."""
    found, main = {DIRECT: group}, group.anchor
    if not main or group.fp16 or group.chained or group.has_banded_input:
        return found
    for name, replacement, derived in algorithms(main, device):
        nodes = tuple(replacement if node is main else node for node in group.nodes)
        found[name] = FusionGroup(nodes, replacement, {**group.derived, **{x.output: x for x in derived}})
    return found
