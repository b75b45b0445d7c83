"""An ONNX language model as a decoder, whose caches grow in place.

The model is converted as it is, with views of the state for its pasts. Each present is then a Concat or a
TensorScatter of its past and the new tokens, and that node gives way to a write of those tokens alone.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend import Port
from tilewright.frontend.language import DecoderFrontend
from tilewright.frontend.onnx.description import describe_model
from tilewright.frontend.onnx.importer import add_model
from tilewright.frontend.onnx.language_folder import LanguageFolder
from tilewright.frontend.onnx.reading import open_onnx
from tilewright.graph.decoder import Decoder
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.precision import round_for_all_readers
from tilewright.ir.index import Size
from tilewright.ops.arguments import conform
from tilewright.ops.attention import HEADS_FOR_TOKENS, causal_attention
from tilewright.ops.indexing import any_outside, overwrite
from tilewright.ops.movement import padded, ramp

_BY_HAND = "its cache cannot grow in place. Run the .onnx file with tw.compile, and pass the cache yourself."
_PAST = re.compile(r"past(?:_key_values)?(?=[._])")


@dataclass(frozen=True)
class _Cache:
    past: str
    present: str
    heads: int
    width: int
    length: int | None  # if it is fixed, as for a TensorScatter


class OnnxDecoder(DecoderFrontend):
    def __init__(self, folder: LanguageFolder) -> None:
        self._folder, self._model = folder, open_onnx(folder.model)
        self.files = (*self._model.files, *folder.files)
        self._inputs, outputs = self._model.ports()
        pasts = [port for port in self._inputs if _PAST.match(port.name)]
        logits = next((port for port in outputs if port.name == "logits"), None)
        if not (pasts and logits):
            raise ModelError(
                f"{folder.model!r} lacks past_key_values or logits, so it is no language model with a cache. "
                "Export it for the task text-generation-with-past. For another kind of model, give "
                "tw.compile the .onnx file."
            )
        self._caches = [self._cache(port, {x.name for x in outputs}) for port in pasts]
        declared, width = (logits.dims or [None])[-1], sum(x.heads * x.width for x in self._caches)
        self.vocabulary = declared if isinstance(declared, int) else folder.setting("vocab_size")
        self.state = Port("state", pasts[0].dtype, (self._caches[0].length or "capacity", width))

    def digest(self) -> str | None:
        model = self._model.digest()
        return model and f"{model} {self._folder.digest}"

    def node_count(self) -> int:
        return self._model.node_count()

    def build(self) -> Graph:
        language, fixed = self._folder.language(), self._caches[0].length
        language = replace(language, context=fixed or language.context)
        decoder = Decoder(
            [(x.heads, x.width) for x in self._caches],
            self.state.dtype,
            language.context,
            self.vocabulary,
            fixed,
        )
        graph, description = decoder.graph, describe_model(self._model.proto)
        # A past with room for the new tokens is the whole of its slot.
        room = decoder.capacity if fixed or "TensorScatter" in description.operators else None
        pasts = {x.past: decoder.cached(n, room or decoder.position) for n, x in enumerate(self._caches)}
        others = {
            x.name: _argument(
                decoder, x, None if "com.microsoft.GroupQueryAttention" in description.operators else room
            )
            for x in self._inputs
            if x.name not in pasts
        }
        items = add_model(graph, self._model.proto, description, {**pasts, **others})
        results = {x.name: item for x, item in zip(description.outputs, items) if isinstance(item, Value)}
        if len((logits := results["logits"]).shape) != 3:
            raise UnsupportedError(f"the logits are {list(logits.shape)}, not [batch, tokens, vocabulary].")
        _append_in_place(decoder, [(x, pasts[x.past], results[x.present]) for x in self._caches], room)
        graph = decoder.finish(logits, language.to_json())
        if room and any(node.output in pasts.values() for node in graph.nodes):
            raise UnsupportedError(f"the model reads a past apart from adding to it, so {_BY_HAND}")
        round_for_all_readers(graph)
        self._model.check_whole()
        return graph

    def _cache(self, port: Port, outputs: set[str]) -> _Cache:
        present = _PAST.sub("present", port.name, count=1)
        if present not in outputs or not port.dims or len(port.dims) != 4:
            raise UnsupportedError(
                f"the input {port} is no cache of [batch, heads, tokens, width] with an output {present!r}."
            )
        _, heads, length, width = port.dims
        return _Cache(
            port.name,
            present,
            heads if isinstance(heads, int) else self._folder.setting("num_key_value_heads"),
            width if isinstance(width, int) else self._folder.setting("head_size", "head_dim"),
            length if isinstance(length, int) else None,
        )


def _argument(decoder: Decoder, port: Port, room: Size | None) -> Value:
    """What an exporter's inputs are for one sequence with no padding. A mask covers all the `room`."""
    graph = decoder.graph
    match port.name:
        case "input_ids":
            x = decoder.tokens
        case "attention_mask" if room:
            places = graph.apply(ramp, Value.of(np.array(0)), Value.of(np.array(1)), count=room)
            x = graph.apply(ops.less, places, graph.from_sizes([decoder.total], (1, 1)))
        case "attention_mask":
            x = graph.apply(ops.broadcast_to, Value.of(np.array(1)), shape=(1, decoder.total))
        case "position_ids":
            x = graph.apply(ops.expand_dims, decoder.positions(), axes=0)
        case "cache_position":
            x = decoder.positions()
        case "write_indices":
            x = graph.from_sizes([decoder.position])
        case "nonpad_kv_seqlen":
            x = graph.from_sizes([decoder.total])
        case "use_cache_branch":
            x = Value.of(np.array([True]))
        case "num_logits_to_keep" | "logits_to_keep":
            x = Value.of(np.ones([1] * len(port.dims or ()), np.int64))
        case _:
            raise UnsupportedError(
                f"the input {port.name!r} is not one that a plain language model takes. Run the .onnx "
                "file with tw.compile, and give it that input yourself."
            )
    return graph.apply(ops.cast, x, dtype=port.dtype)


def _append_in_place(
    decoder: Decoder, caches: Sequence[tuple[_Cache, Value, Value]], room: Size | None
) -> None:
    graph = decoder.graph
    makers = {node.output: node for node in graph.nodes}
    appenders = {_appender(*cache, makers): number for number, cache in enumerate(caches)}
    nodes, graph.nodes, checked = graph.nodes, [], set[Value]()
    for node in nodes:
        if (
            node.op is causal_attention
            and len(node.inputs) == 4
            and node.inputs[3] in checked
            and node.inputs[1].shape[2] == decoder.total
        ):
            node = replace(node, inputs=node.inputs[:3])
        if (number := appenders.get(node)) is None:
            graph.nodes.append(node)
            continue
        if node.op is overwrite and node.inputs[2] not in checked:
            checked.add(node.inputs[2])
            failed = graph.apply(any_outside, node.inputs[2], low=decoder.position, high=decoder.position)
            graph.check(failed, "the model writes to its cache elsewhere than at the position.")
        decoder.append(number, graph.apply(ops.transpose, node.inputs[1], perm=HEADS_FOR_TOKENS))
        length: Size = node.output.shape[2]
        graph.require_equal(length, room or decoder.total, "a cache has the wrong length.")
        whole = decoder.cached(number, length)
        graph.nodes.append(Node(ops.cast, (whole,), {"dtype": node.output.dtype}, node.output))


def _appender(cache: _Cache, past: Value, present: Value, makers: Mapping[Value, Node]) -> Node:
    def before(value: Value, *skipped: object) -> Value:
        while value in makers and makers[value].op in skipped:
            value = makers[value].inputs[0]
        return value

    node = makers.get(before(present, ops.cast))
    if (
        node is None
        or (node.op, len(node.inputs)) not in ((ops.concat, 2), (overwrite, 3))
        or node.attrs.get("axis") not in (2, -2)
        or before(node.inputs[0], ops.cast, padded, conform) is not past
    ):
        raise UnsupportedError(
            f"the output {cache.present!r} is not its past with the new tokens appended, so {_BY_HAND}"
        )
    return node
