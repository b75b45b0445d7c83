"""The graph of a language model that keeps its keys and values between runs, whatever its front end.

Its inputs are the new `tokens`, the `position` of the first of them, and the `state`. Its output is the
`logits` of the last token. The state has a row for each position that it can hold, but it is not laid out by
rows: it is cut into a slot for each cache. A slot has its tokens one after another, so a run appends to it
by computing the new tokens' keys or values in their place.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import ops
from tilewright.graph.graph import Graph, Node, State, Value
from tilewright.graph.simplify import without_dead_nodes
from tilewright.graph.sizes import term
from tilewright.ir.expr import itemsize
from tilewright.ir.index import Size, Var, size, symbols
from tilewright.ops.attention import HEADS_FOR_TOKENS
from tilewright.ops.indexing import any_outside
from tilewright.ops.movement import along_axis, ramp, strided_slice
from tilewright.ops.packed import packed_matmul

_TYPICAL_TOKENS = 128
_AFTER_THE_HEAD = (ops.add, ops.cast, ops.div, ops.mul, ops.tanh)


class Decoder:
    """`caches` has the heads and the width of each, and the model can see `context` tokens.

    The caller chooses the state's capacity, unless the model has a `fixed` one.
    """

    def __init__(
        self,
        caches: Sequence[tuple[int, int]],
        dtype: str,
        context: int,
        vocabulary: int,
        fixed: int | None = None,
    ) -> None:
        self.count = Var("tokens", least=0, typical=min(_TYPICAL_TOKENS, -(-context // 2)))
        self.capacity = capacity = fixed or Var("capacity", least=0, typical=4 * _TYPICAL_TOKENS)
        self._caches, self._dtype = caches, dtype
        widths = [math.prod(cache) for cache in caches]
        tokens, position = Value("tokens", (self.count,), "int64"), Value("position", (), "int64")
        self._state = State(Value("state", (capacity, sum(widths)), dtype), {}, [])
        graph = self.graph = Graph([tokens, position, self._state.holder], state=self._state)
        graph.declared = {var: var.name for var in symbols(self.count, capacity)}
        graph.require(term(self.count) >= 1, "there are no tokens. Give at least one.")
        graph.require(graph.scalars(position)[0] >= 0, "the position is negative.")
        self.position = graph.size_of(graph.scalars(position)[0], "position", like=2 * _TYPICAL_TOKENS)
        self.total = size(self.position + self.count)
        graph.require(term(self.total) <= context, f"the tokens go past the model's context of {context}.")
        graph.require(term(self.total) <= capacity, "the tokens go past the capacity of the state.")
        failed = graph.apply(any_outside, tokens, low=0, high=vocabulary - 1)
        graph.check(failed, f"a token is out of range. The valid range is 0 to {vocabulary - 1}.")
        self.tokens = graph.apply(ops.expand_dims, tokens, axes=0)
        self._slots = [size(capacity * sum(widths[:n]) * itemsize(dtype)) for n in range(len(caches))]

    def positions(self) -> Value:
        """Of the new tokens."""
        start, step = self.graph.from_sizes([self.position], ()), Value.of(np.array(1, np.int64))
        return self.graph.apply(ramp, start, step, count=self.count)

    def cached(self, number: int, length: Size) -> Value:
        """The first tokens of a cache, as (1, heads, tokens, width). Any later node may read them."""
        view = Value(f"cache{number}", (1, length, *self._caches[number]), self._dtype)
        self._state.places[view] = self._slots[number]
        return self.graph.apply(ops.transpose, view, perm=HEADS_FOR_TOKENS)

    def append(self, number: int, new: Value) -> None:
        """Write the new tokens of a cache, which are (1, tokens, heads, width)."""
        heads, width = self._caches[number]
        new = self.graph.conform(new, (1, self.count, heads, width))
        written = Value(f"cache{number}.new", new.shape, self._dtype)
        self.graph.nodes.append(Node(ops.cast, (new,), {"dtype": self._dtype}, written))
        start = self.position * heads * width * itemsize(self._dtype)
        self._state.places[written] = size(self._slots[number] + start)
        self._state.written.append(written)

    def finish(self, logits: Value, language: str) -> Graph:
        """`logits` are (1, tokens, vocabulary), for all of the tokens or only the last."""
        last = self.graph.apply(ops.cast, self._of_last_token(logits), dtype="float32")
        self.graph.outputs = [("logits", self.graph.apply(ops.reshape, last, shape=logits.shape[-1:]))]
        self.graph.language = language
        return without_dead_nodes(self.graph)

    def _of_last_token(self, x: Value) -> Value:
        """The last matmul, and what follows it, are computed for no other token."""
        if len(x.shape) < 3 or x.shape[1] == 1:
            return x
        node = next((node for node in reversed(self.graph.nodes) if node.output is x), None)
        if node and node.op in _AFTER_THE_HEAD and all(len(y.shape) in (0, 1, 3) for y in node.inputs):
            return self.graph.apply(node.op, *map(self._of_last_token, node.inputs), **node.attrs)
        if node and (node.op is packed_matmul or (node.op is ops.matmul and len(node.inputs[1].shape) == 2)):
            return self.graph.apply(node.op, self._last_row(node.inputs[0]), *node.inputs[1:], **node.attrs)
        return self._last_row(x)

    def _last_row(self, x: Value) -> Value:
        return self.graph.apply(strided_slice, x, **along_axis(x.shape, 1, size(x.shape[1] - 1), 1))
