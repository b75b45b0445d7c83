"""Other definitions of a group's main computation, to be chosen among by cost or by measurement."""

from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.graph import Node, Value
from tilewright.graph.group import Group
from tilewright.graph.pairing import in_pairs
from tilewright.ops.integer_winograd import exact_tiles, integer_winograd_conv, integer_winograd_weights
from tilewright.ops.quantisation import integer_conv
from tilewright.ops.winograd import TILES, winograd_conv, winograd_weights
from tilewright.target import Cpu, Device

DIRECT = "direct"
_FEWEST_CHANNELS = 8  # with fewer, the transforms cost more than the products that they save


def algorithms(group: Group, winograd: bool, device: Device | None = None) -> dict[str, Group]:
    """The group under each algorithm that applies to it, by name. Some apply only on certain devices."""
    found, conv = {DIRECT: group}, group.anchor
    if not winograd or not conv or group.half or group.chained:
        return found
    pairs = isinstance(device, Cpu) and device.has_spare_adders
    if pairs and (paired := in_pairs(conv)):
        found["paired"] = _with_anchor(group, *paired)
    if not _suits_winograd(conv):
        return found
    x, weights = conv.inputs
    assert weights.data is not None
    whole = conv.op is integer_conv
    attrs = {"pads": conv.attrs["pads"]} | ({"fill": conv.attrs.get("fill", 0)} if whole else {})
    for tile in exact_tiles(x.dtype, weights.data) if whole else TILES:
        wider = Value(weights.name, (tile + 2, tile + 2, *weights.shape[:2]), "int16" if whole else "float32")
        transform = Node(
            integer_winograd_weights if whole else winograd_weights, (weights,), {"tile": tile}, wider
        )
        fast = Node(
            integer_winograd_conv if whole else winograd_conv, (x, wider), attrs | {"tile": tile}, conv.output
        )
        found[f"winograd{tile}"] = _with_anchor(group, fast, [transform])
    return found


def _with_anchor(group: Group, anchor: Node, derived: Sequence[Node]) -> Group:
    nodes = tuple(anchor if node is group.anchor else node for node in group.nodes)
    return Group(nodes, anchor, {**group.derived, **{node.output: node for node in derived}})


def _suits_winograd(node: Node) -> bool:
    if node.op not in (ops.conv, integer_conv):
        return False
    weights, attrs = node.inputs[1], node.attrs
    return (
        weights.data is not None
        and (weights.dtype == "float32" or node.op is integer_conv)
        and weights.shape[2:] == (3, 3)
        and min(weights.data.shape[:2]) >= _FEWEST_CHANNELS
        and {*attrs["strides"], *attrs["dilations"], attrs.get("groups", 1)} == {1}
    )
