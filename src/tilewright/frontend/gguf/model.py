"""The layers of the Llama and Qwen families, from a GGUF file's keys and tensors."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.activity import counted
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend import Port
from tilewright.frontend.gguf import weights
from tilewright.frontend.gguf.reading import GgufFile, GgufTensor, read_gguf
from tilewright.frontend.gguf.vocabulary import language_of
from tilewright.frontend.language import DecoderFrontend
from tilewright.graph.decoder import Decoder
from tilewright.graph.graph import Graph, Value
from tilewright.ops.attention import causal_attention, rotary

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_CACHE_TYPE = "float16"  # as in llama.cpp


class _Sizes:
    def __init__(self, file: GgufFile) -> None:
        self.architecture = name = file.field("general.architecture", str)
        if name not in _ARCHITECTURES:
            raise UnsupportedError(
                f"the architecture {name!r} is not supported in GGUF. These are: "
                f"{', '.join(_ARCHITECTURES)}. For another, use the model's ONNX folder."
            )

        def count(key: str, default: int | None = None) -> int:
            if (n := file.field(f"{name}.{key}", int, default)) < 1:
                raise ModelError(f"the key '{name}.{key}' is {n}. Convert the model again.")
            return n

        if file.field(f"{name}.expert_count", int, 0):
            raise UnsupportedError("a mixture of experts is not supported. Use a dense model.")
        self.layers, self.context = count("block_count"), count("context_length")
        self.hidden, self.inner = count("embedding_length"), count("feed_forward_length")
        self.heads = count("attention.head_count")
        self.groups = count("attention.head_count_kv", self.heads)
        self.key_width = count("attention.key_length", self.hidden // self.heads)
        self.value_width = count("attention.value_length", self.hidden // self.heads)
        self.rotated = count("rope.dimension_count", self.key_width)
        self.epsilon = file.field(f"{name}.attention.layer_norm_rms_epsilon", float)
        if self.heads % self.groups or self.rotated % 2 or self.rotated > self.key_width:
            raise ModelError("the model's counts of heads and rotated numbers do not fit. Convert it again.")
        table = file.tensors.get("token_embd.weight")
        if table is None or self.layers > len(file.tensors):
            raise ModelError(f"{file.source.path!r} lacks its weights. Use the model's whole file.")
        self.vocabulary = table.shape[0]
        self.caches = [(self.groups, self.key_width), (self.groups, self.value_width)] * self.layers


class GgufModel(DecoderFrontend):
    def __init__(self, path: str) -> None:
        self._file = read_gguf(path)
        self._sizes, self.files = _Sizes(self._file), (self._file.source,)
        self.vocabulary = self._sizes.vocabulary
        self.state = Port("state", _CACHE_TYPE, ("capacity", sum(map(math.prod, self._sizes.caches))))
        for tensor in self._file.tensors.values():
            weights.check_format(tensor)

    def digest(self) -> str | None:
        return self._file.source.digest()

    def build(self) -> Graph:
        return _Builder(self._file, self._sizes).build()


class _Builder:
    def __init__(self, file: GgufFile, sizes: _Sizes) -> None:
        self._file, self._sizes, self._unread = file, sizes, dict(file.tensors)
        self._decoder = Decoder(sizes.caches, _CACHE_TYPE, sizes.context, sizes.vocabulary)
        self._graph = self._decoder.graph
        self._apply = self._graph.apply

    def build(self) -> Graph:
        sizes = self._sizes
        table = weights.matrix(self._tensor("token_embd.weight", sizes.vocabulary, sizes.hidden))
        x = table.rows(self._graph, self._decoder.tokens)
        for layer in counted(range(sizes.layers), "building layers"):
            x = self._apply(ops.add, x, self._attention(x, layer))
            x = self._apply(ops.add, x, self._feed_forward(x, f"blk.{layer}"))
        x = self._normalised(x, "output_norm")
        if "output.weight" in self._unread:
            logits = self._linear(x, "output", sizes.vocabulary)
        else:
            logits = table.times(self._graph, x, may_round=True)
        for name in self._unread:
            raise UnsupportedError(f"the tensor {name!r} is no part of a plain {sizes.architecture} model.")
        return self._decoder.finish(logits, language_of(self._file, sizes.context).to_json())

    def _attention(self, x: Value, layer: int) -> Value:
        sizes, decoder, block = self._sizes, self._decoder, f"blk.{layer}"
        x = self._normalised(x, f"{block}.attn_norm")

        def heads(letter: str, count: int, width: int) -> Value:
            order = self._halves_first(count) if letter != "v" and sizes.architecture == "llama" else None
            y = self._linear(x, f"{block}.attn_{letter}", count * width, order)
            return self._apply(ops.reshape, y, shape=(1, decoder.count, count, width))

        q, k = heads("q", sizes.heads, sizes.key_width), heads("k", sizes.groups, sizes.key_width)
        v = heads("v", sizes.groups, sizes.value_width)
        if sizes.architecture == "qwen3":
            q, k = self._normalised(q, f"{block}.attn_q_norm"), self._normalised(k, f"{block}.attn_k_norm")
        q, k = (self._apply(rotary, y, *self._rotation, interleaved=False) for y in (q, k))
        decoder.append(2 * layer, k)
        decoder.append(2 * layer + 1, v)
        keys, values = (decoder.cached(2 * layer + n, decoder.total) for n in (0, 1))
        scale = self._number("attention.scale", 0) or 1 / math.sqrt(sizes.key_width)
        y = self._apply(causal_attention, q, keys, values, scale=scale)
        y = self._apply(ops.reshape, y, shape=(1, decoder.count, sizes.heads * sizes.value_width))
        return self._linear(y, f"{block}.attn_output", sizes.hidden)

    def _feed_forward(self, x: Value, block: str) -> Value:
        x = self._normalised(x, f"{block}.ffn_norm")
        gate, up = (self._linear(x, f"{block}.ffn_{name}", self._sizes.inner) for name in ("gate", "up"))
        y = self._apply(ops.mul, self._apply(ops.swish, gate), up)
        return self._linear(y, f"{block}.ffn_down", self._sizes.hidden)

    def _linear(self, x: Value, name: str, outputs: int, order: NDArray[np.intp] | None = None) -> Value:
        matrix = weights.matrix(self._tensor(f"{name}.weight", outputs, x.shape[-1]), order)
        y = matrix.times(self._graph, x, may_round=True)
        y.name = name
        if f"{name}.bias" not in self._unread:
            return y
        return self._apply(ops.add, y, weights.vector(self._tensor(f"{name}.bias", outputs), order))

    def _normalised(self, x: Value, name: str) -> Value:
        scale = weights.vector(self._tensor(f"{name}.weight", x.shape[-1]))
        return self._apply(ops.rms_norm, x, scale, epsilon=self._sizes.epsilon)

    def _halves_first(self, heads: int) -> NDArray[np.intp]:
        """In Llama's files the two numbers of a rotated pair are neighbours. Vectors want them apart."""
        width, rotated = self._sizes.key_width, self._sizes.rotated
        inside = np.r_[0:rotated:2, 1:rotated:2, rotated:width]
        return np.ravel(np.arange(heads)[:, None] * width + inside)

    @cached_property
    def _rotation(self) -> list[Value]:
        """The cosines and sines of the new tokens' angles."""
        frequencies, size = self._frequencies()
        positions = self._apply(ops.cast, self._decoder.positions(), dtype="float32")
        positions = self._apply(ops.expand_dims, positions, axes=1)
        angles = self._apply(ops.mul, positions, Value.of(frequencies.astype(np.float32), "frequencies"))
        factor = Value.of(np.array(size, np.float32))
        return [self._apply(ops.mul, self._apply(op, angles), factor) for op in (ops.cos, ops.sin)]

    def _frequencies(self) -> tuple[NDArray[np.float64], float]:
        """Of each pair, and the factor by which the rotation also scales."""
        sizes, base = self._sizes, self._number("rope.freq_base", 10000)
        if not 1 < base < math.inf:
            raise ModelError(f"the base of the rotary frequencies is {base}. Convert the model again.")
        pairs = np.arange(sizes.rotated // 2)
        plain = base ** (-2 * pairs / sizes.rotated)
        if "rope_freqs.weight" in self._unread:
            plain /= weights.vector(self._tensor("rope_freqs.weight", len(pairs))).constant()
        kind = self._file.field(f"{sizes.architecture}.rope.scaling.type", str, "linear")
        stretch = self._number("rope.scaling.factor", self._number("rope.scale_linear", 0)) or 1
        size = self._number("rope.scaling.attn_factor", 1)
        if kind in ("none", "linear"):
            return plain / (stretch if kind == "linear" else 1), size
        if kind != "yarn":
            raise UnsupportedError(
                f"rotary scaling of the kind {kind!r} is not supported. Linear and YaRN are."
            )
        trained = (
            self._file.field(f"{sizes.architecture}.rope.scaling.original_context_length", int, 0)
            or sizes.context
        )
        # A pair that turns often in the trained context is left alone, and one that seldom does is slowed.
        often, seldom = (math.log(trained / (n * math.tau), base) * sizes.rotated / 2 for n in (32, 1))
        low, high = max(math.floor(often), 0), min(math.ceil(seldom), sizes.rotated - 1)
        slowed = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        return plain * (1 - slowed + slowed / stretch), size * (1 + 0.1 * math.log(max(stretch, 1)))

    def _number(self, key: str, default: float) -> float:
        return self._file.field(f"{self._sizes.architecture}.{key}", float, float(default))

    def _tensor(self, name: str, *shape: object) -> GgufTensor:
        if (tensor := self._unread.pop(name, None)) is None:
            raise ModelError(f"the model lacks the tensor {name!r}. Convert it again.")
        if tensor.shape != shape:
            raise ModelError(f"the tensor {name!r} is {list(tensor.shape)}, but should be {list(shape)}.")
        return tensor
