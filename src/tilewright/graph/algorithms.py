"""Other definitions of a group's main computation, to be chosen among by cost or by measurement."""

from collections.abc import Iterator

from tilewright.graph.graph import Node, Value
from tilewright.graph.group import Group
from tilewright.graph.minimal_filtering import FEWEST_CHANNELS, Restated, filtered
from tilewright.graph.pairing import in_pairs
from tilewright.ops.integer_winograd import exact_tiles, integer_winograd_conv, integer_winograd_weights
from tilewright.ops.quantisation import integer_conv
from tilewright.target import Cpu, Device

DIRECT = "direct"


def algorithms(group: Group, winograd: bool, device: Device | None = None) -> dict[str, Group]:
    """The group under each algorithm that applies to it, by name. Some apply only on certain devices."""
    found, main = {DIRECT: group}, group.anchor
    if not winograd or not main or group.half or group.chained:
        return found
    pairs = isinstance(device, Cpu) and device.has_spare_adders
    others = [*filtered(main, isinstance(device, Cpu), pairs), *_filtered_integers(main)]
    if pairs and (paired := in_pairs(main)):
        others.append(Restated("paired", [paired[0]], paired[1]))
    for name, replacement, derived in others:
        nodes = tuple(new for node in group.nodes for new in (replacement if node is main else [node]))
        found[name] = Group(nodes, replacement[-1], {**group.derived, **{x.output: x for x in derived}})
    return found


def _filtered_integers(conv: Node) -> Iterator[Restated]:
    if conv.op is not integer_conv:
        return
    (x, weights), attrs = conv.inputs, conv.attrs
    if weights.data is None or weights.shape[2:] != (3, 3) or min(weights.data.shape[:2]) < FEWEST_CHANNELS:
        return
    if {*attrs["strides"], *attrs["dilations"], attrs.get("groups", 1)} != {1}:
        return
    for tile in exact_tiles(x.dtype, weights.data):
        wider = Value(weights.name, (tile + 2, tile + 2, *weights.shape[:2]), "int16")
        transform = Node(integer_winograd_weights, (weights,), {"tile": tile}, wider)
        geometry = {"pads": attrs["pads"], "fill": attrs.get("fill", 0), "tile": tile}
        yield Restated(
            f"winograd{tile}", [Node(integer_winograd_conv, (x, wider), geometry, conv.output)], [transform]
        )
