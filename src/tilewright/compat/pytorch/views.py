"""Results that are views: of an input, of what another result also shows, or with gaps in them.

Compiled code gives dense arrays that share nothing. So it gives the tensor that such a result is a view of,
and PyTorch makes the view, which computes nothing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.frontend.pytorch.capture import memory_order


@dataclass(frozen=True)
class View:
    """All but `dtype` are positions among the arguments and then the graph's results."""

    base: int
    dtype: Any
    sizes: slice
    strides: slice
    bytes_further: int  # than the base's start

    def of(self, known: Sequence[Any]) -> Any:
        base, geometry = known[self.base], (known[self.sizes], known[self.strides])
        start = (base.storage_offset() * base.itemsize + known[self.bytes_further]) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(*geometry, start)
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, *geometry)


def separate_views(module: Any) -> list[int | View]:
    """Make an FX graph give only tensors of its own. Each result is then at a position, or is a view."""
    inputs, end = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    bases = [_base(x) for x in end.args[0]]
    uses, known, results = Counter(bases), list(inputs), list[int | View]()
    places = {node: n for n, node in enumerate(inputs)}

    def added(*values: Any) -> slice:
        known.extend(values)
        return slice(len(known) - len(values), len(known))

    for result, base in zip(end.args[0], bases):
        if base is None or (base not in places and uses[base] == 1 and _is_dense(result)):
            results.append(added(result).start)
            continue
        if base not in places:
            places[base] = added(base).start
        own, whole = result.meta["val"], base.meta["val"]
        further = own.storage_offset() * own.itemsize - whole.storage_offset() * whole.itemsize
        view = View(places[base], own.dtype, added(*own.shape), added(*own.stride()), added(further).start)
        results.append(places[base] if result is base else view)
    end.args = (known[len(inputs) :],)
    return results


def _base(result: Any) -> Any:
    """The input or the new tensor whose storage a result shows, if it can be made from that."""
    if not isinstance(result, torch.fx.Node) or not torch.is_tensor(own := result.meta.get("val")):
        return None
    base = node = result
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if torch.is_tensor(value := node.meta.get("val")):
            if value.untyped_storage()._cdata != own.untyped_storage()._cdata:
                break
            base = node
    return base if not own.is_neg() and (base.op == "placeholder" or _is_dense(base)) else None


def _is_dense(node: Any) -> bool:
    return memory_order(node.meta["val"]) is not None
