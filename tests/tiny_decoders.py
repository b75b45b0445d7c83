"""Tiny language models with random weights, as GGUF files and ONNX folders, and what they should compute."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
import onnx
import tokenizers
from onnx_builder import parsed, randn, run_onnxruntime

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_start|>", "<|im_end|>"]
MERGES = ["t h", "th e", "Ġ the", "1 2"]
TOKENS = [
    *SPECIAL,
    *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    *(x.replace(" ", "") for x in MERGES),
]
BYTE_PAIRS = {
    "model": "gpt2",
    "pre": "qwen2",
    "tokens": TOKENS,
    "merges": MERGES,
    "token_type": [3, 3] + [1] * (len(TOKENS) - 2),
    "eos_token_id": 1,
}
_HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q2_K": (80, 82)}  # where a block's scales lie


def quantised(rng, rows, depth, format):
    kind = gguf.GGMLQuantizationType[format]
    if format not in _HALVES:
        return gguf.quantize((rng.standard_normal((rows, depth)) / depth**0.5).astype(np.float32), kind)
    blocks = rng.integers(0, 256, (rows, depth // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    sizes = {"Q4_K": (2e-4, 15e-4), "Q5_K": (1e-4, 15e-4)}.get(format, (4e-5, 4e-5))
    for at, size in zip(_HALVES[format], sizes):
        blocks[..., at : at + 2] = np.float16(rng.uniform(0.5, 1, (*blocks.shape[:2], 1)) * size).view(
            np.uint8
        )
    return blocks.reshape(rows, -1)


@dataclass
class TinyGguf:
    architecture: str = "llama"
    format: str = "Q4_0"
    hidden: int = 64
    inner: int = 96
    heads: int = 4
    groups: int = 2
    width: int = 16
    layers: int = 2
    context: int = 400
    tied: bool = True

    def write(self, path, vocabulary=BYTE_PAIRS, template=TEMPLATE, keys=None, tensors=None):
        rng, name = np.random.default_rng(0), self.architecture
        out, count = gguf.GGUFWriter(path, name), len(vocabulary.get("tokens", TOKENS))
        fields = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.groups,
            "attention.key_length": self.width,
            "attention.value_length": self.width,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 5000.0,
            **(keys or {}),
        }
        fields = {f"{name}.{key}": value for key, value in fields.items()}
        fields |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        for key, value in (fields | ({"tokenizer.chat_template": template} if template else {})).items():
            kind = gguf.GGUFValueType.get_type(value)
            out.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
        self.weights = {}
        for key, shape in self._shapes(count).items():
            if len(shape) == 1:
                self.weights[key] = rng.uniform(-0.3, 0.3, shape).astype(np.float32) + ("norm" in key)
                out.add_tensor(key, self.weights[key])
            else:
                data, kind = quantised(rng, *shape, self.format), gguf.GGMLQuantizationType[self.format]
                self.weights[key] = gguf.dequantize(data, kind)
                out.add_tensor(key, data, raw_dtype=kind)
        for key, array in (tensors or {}).items():
            out.add_tensor(key, array)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        return path

    def _shapes(self, count):
        wide, narrow = self.heads * self.width, self.groups * self.width
        layer = {"attn_norm.weight": (self.hidden,), "ffn_norm.weight": (self.hidden,)}
        for letter, rows in zip("qkv", (wide, narrow, narrow)):
            layer[f"attn_{letter}.weight"] = rows, self.hidden
            layer |= {f"attn_{letter}.bias": (rows,)} if self.architecture == "qwen2" else {}
        if self.architecture == "qwen3":
            layer |= dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (self.width,))
        layer |= dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (self.inner, self.hidden))
        layer |= {"attn_output.weight": (self.hidden, wide), "ffn_down.weight": (self.hidden, self.inner)}
        tables = ["token_embd.weight"] if self.tied else ["token_embd.weight", "output.weight"]
        shapes = dict.fromkeys(tables, (count, self.hidden)) | {"output_norm.weight": (self.hidden,)}
        return shapes | {f"blk.{n}.{key}": shape for n in range(self.layers) for key, shape in layer.items()}

    def logits(self, tokens, slowed=1):
        """Of every token, in float64. Each rotation is `slowed` by its factor."""
        w, count = self.weights, len(tokens)
        angles = (
            np.arange(count)[:, None, None] * 5000 ** -(np.arange(0, self.width, 2) / self.width) / slowed
        )

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

        def linear(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def turned(x):
            a, b = (x[..., ::2], x[..., 1::2]) if self.architecture == "llama" else np.split(x, 2, -1)
            return (a + 1j * b) * np.exp(1j * angles)

        x = w["token_embd.weight"][tokens].astype(np.float64)
        for block in (f"blk.{n}" for n in range(self.layers)):
            y = norm(x, f"{block}.attn_norm")
            q, k, v = (linear(y, f"{block}.attn_{letter}").reshape(count, -1, self.width) for letter in "qkv")
            if self.architecture == "qwen3":
                q, k = norm(q, f"{block}.attn_q_norm"), norm(k, f"{block}.attn_k_norm")
            k, v = (np.repeat(y, self.heads // self.groups, axis=1) for y in (k, v))
            scores = np.einsum("thd,shd->hts", turned(q), turned(k).conj()).real / self.width**0.5
            shares = np.exp(scores) * np.tri(count)
            mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
            x = x + linear(mixed.reshape(count, -1), f"{block}.attn_output")
            gate, up = (
                linear(norm(x, f"{block}.ffn_norm"), f"{block}.ffn_{name}") for name in ("gate", "up")
            )
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.ffn_down")
        return linear(norm(x, "output_norm"), "token_embd" if self.tied else "output")


def check_feeding(sequence, tokens, expected, cuts, tolerance):
    """Feed the tokens in runs that end at the `cuts`. `expected` has the logits after every token."""
    for start, stop in zip([0, *cuts], cuts):
        error = np.abs(sequence.feed(tokens[start:stop]) - expected[stop - 1]).max()
        assert error <= tolerance * np.abs(expected).max(), f"after {stop} tokens"


def some_tokens(count):
    return np.random.default_rng(count).integers(2, len(TOKENS), count)


# One layer of attention in each way that exporters write it. Each reads q, k and v, and makes y.

_HEADS = """
    q4 = Reshape(q, cut)  k4 = Reshape(k, cut)  v4 = Reshape(v, cut)
    qh = Transpose<perm = [0, 2, 1, 3]>(q4)
    kh = Transpose<perm = [0, 2, 1, 3]>(k4)
    vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    {}
    joined = Transpose<perm = [0, 2, 1, 3]>(yh)  y = Reshape(joined, whole)
"""
_MASK = "int64[b, total] attention_mask"
LAYERS = {
    "GroupQueryAttention": (
        _MASK,
        """sums = ReduceSum<keepdims = 0>(attention_mask, ones)  less = Sub(sums, ones)
        lasts = Cast<to = 6>(less)
        sizes = Shape(attention_mask)  length = Gather(sizes, one)  total = Cast<to = 6>(length)
        y, KEYS, VALUES = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2, do_rotary = 1>
            (q, k, v, PAST_K, PAST_V, lasts, total, cos, sin)""",
    ),
    "Attention": (
        _MASK,
        _HEADS.format('yh, KEYS, VALUES = Attention<is_causal = 1>(qh, kh, vh, "", PAST_K, PAST_V)'),
    ),
    "TensorScatter": (
        "int64[b] write_indices, int64[b] nonpad_kv_seqlen",
        _HEADS.format(
            """KEYS = TensorScatter(PAST_K, kh, write_indices)
            VALUES = TensorScatter(PAST_V, vh, write_indices)
            yh = Attention<is_causal = 1>(qh, KEYS, VALUES, "", "", "", nonpad_kv_seqlen)"""
        ),
    ),
    "Concat": (
        f"{_MASK}, int64[b, t] position_ids",
        _HEADS.format(
            """KEYS = Concat<axis = -2>(PAST_K, kh)  VALUES = Concat<axis = -2>(PAST_V, vh)
            counts = CumSum(attention_mask, one)  places = Sub(counts, one)
            row = Unsqueeze(position_ids, last)
            seen = LessOrEqual(places, row)  kt = Transpose<perm = [0, 1, 3, 2]>(KEYS)
            products = MatMul(qh, kt)
            scores = Where(seen, products, lowest)  shares = Softmax(scores)  yh = MatMul(shares, VALUES)"""
        ),
    ),
}
ROOM = 100


def onnx_decoder(layer, edit=lambda text: text):
    inputs, nodes = LAYERS[layer]
    past = f"float[b, 2, {ROOM if layer == 'TensorScatter' else 'p'}, 16]"
    text = f"""g (int64[b, t] input_ids, {inputs}, {past} PAST_K, {past} PAST_V)
        => (float[b, t, {len(TOKENS)}] logits, float[b, 2, n, 16] KEYS, float[b, 2, n, 16] VALUES) {{
        x = Gather(table, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        {nodes}
        logits = MatMul(y, head)
    }}"""
    text = edit(text)
    for short, name in {"PAST_K": "past_key_values.0.key", "PAST_V": "past_key_values.0.value"}.items():
        text = text.replace(short, f'"{name}"')
    angles, weights = np.outer(np.arange(ROOM), 100.0 ** -np.arange(0, 1, 1 / 8)), randn(3, 32, 32) / 8
    constants = {
        "cut": [0, 0, 2, 16],
        "whole": [0, 0, 32],
        "one": 1,
        "ones": [1],
        "last": [-1],
        "lowest": -1e30,
    }
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles), **dict(zip(("wq", "wk", "wv"), weights))}
    constants |= {"table": randn(len(TOKENS), 32), "head": randn(32, len(TOKENS))}
    text = text.replace("KEYS", '"present.0.key"').replace("VALUES", '"present.0.value"')
    return parsed(text, opset=24, ir=10, **constants)


def onnx_logits(model, tokens):
    """Of every token, by ONNX Runtime in one run."""
    count, names = len(tokens), [x.name for x in model.graph.input]
    past = np.zeros((1, 2, ROOM if "write_indices" in names else 0, 16), np.float32)
    feeds = {"input_ids": [tokens], "attention_mask": [[1] * count], "position_ids": [range(count)]}
    feeds |= {"write_indices": [0], "nonpad_kv_seqlen": [count]}
    return run_onnxruntime(model, {name: np.array(feeds.get(name, past)) for name in names})[0][0]


def write_folder(folder, model, name="model.onnx"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / name)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": ROOM, "eos_token_id": 1}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    vocabulary = {token: n for n, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [tuple(x.split()) for x in MERGES]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([tokenizers.AddedToken(x, normalized=True, special=True) for x in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
