"""Other definitions of a group's main computation, to be chosen among by cost or by measurement."""

from tilewright.graph.group import FusionGroup
from tilewright.select.pairing import in_pairs
from tilewright.select.winograd import Restated, filtered, filtered_integers
from tilewright.target import Cpu, Device

DIRECT = "direct"


def algorithms(group: FusionGroup, winograd: bool, device: Device | None = None) -> dict[str, FusionGroup]:
    """The group under each algorithm that applies to it, by name. Some apply only on certain devices."""
    found, main = {DIRECT: group}, group.anchor
    if not winograd or not main or group.half or group.chained:
        return found
    pairs = isinstance(device, Cpu) and device.has_spare_adders
    others = [*filtered(main, isinstance(device, Cpu), pairs), *filtered_integers(main)]
    if pairs and (paired := in_pairs(main)):
        others.append(Restated("paired", *paired))
    for name, replacement, derived in others:
        nodes = tuple(replacement if node is main else node for node in group.nodes)
        found[name] = FusionGroup(nodes, replacement, {**group.derived, **{x.output: x for x in derived}})
    return found
