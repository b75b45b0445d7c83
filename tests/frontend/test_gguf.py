"""GGUF files: their formats, their families, their vocabularies, and what is refused."""

import gguf
import numpy as np
import pytest
import tokenizers
from host_targets import TARGETS
from tiny_decoders import BYTE_PAIRS, TOKENS, TinyGguf, check_feeding, quantised, some_tokens

import tilewright as tw
from tilewright.compiler import compile_graph
from tilewright.frontend import open_model
from tilewright.frontend.gguf import weights
from tilewright.frontend.gguf.reading import GgufTensor, read_gguf
from tilewright.frontend.gguf.vocabulary import language_of
from tilewright.graph.graph import Graph, Value
from tilewright.language.text import Text
from tilewright.runtime.files import SourceFile
from tilewright.target import parse_target

FORMATS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_has_the_numbers_that_the_gguf_package_reads(tmp_path, format, target):
    rng = np.random.default_rng(0)
    data = quantised(rng, 21, 512, format)
    (path := tmp_path / "bytes").write_bytes(data.tobytes())
    matrix = weights.matrix(GgufTensor("w", format, (21, 512), SourceFile.at(path), 0, data.nbytes))
    graph = Graph([x := Value("x", (3, 512), "float32"), ids := Value("ids", (21,), "int64")])
    graph.outputs = [("rows", matrix.rows(graph, ids)), ("products", matrix.times(graph, x, may_round=True))]
    # Rounding to bytes loses nothing of these, so the products are as exact as floats.
    given = rng.integers(-127, 128, (3, 512)).astype(np.float32)
    given[:, ::16] = 127
    found = compile_graph(graph, parse_target(target, 2)).engine().run({"x": given, "ids": np.arange(21)})
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[format])
    np.testing.assert_allclose(found["rows"], expected, rtol=0, atol=2e-7 * np.abs(expected).max())
    np.testing.assert_allclose(found["products"], given @ expected.T, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (TinyGguf("llama", "F32", heads=3, groups=1, width=24, hidden=40, inner=50), 1e-3),  # a float16 cache
        (TinyGguf("qwen2", "F16", heads=7, groups=1, tied=False), 1e-3),
        (TinyGguf("qwen3", "BF16", heads=2, groups=2, width=128), 1e-3),
        (TinyGguf("llama", "Q4_0"), 3e-2),  # activations in bytes
    ],
    ids=["llama", "qwen2", "qwen3", "bytes"],
)
def test_each_family_computes_its_definition_however_the_tokens_are_cut(tmp_path, model, tolerance):
    sequence, tokens = tw.LanguageModel(model.write(tmp_path / "m.gguf"), threads=2).start(), some_tokens(400)
    check_feeding(sequence, tokens, model.logits(tokens), [1, 2, 5, 63, 64, 65, 66, 399, 400], tolerance)


@pytest.mark.slow
def test_rotations_are_slowed_by_the_files_factors(tmp_path):
    model, factors = TinyGguf(format="F32", layers=1), np.linspace(1, 8, 8, dtype=np.float32)
    keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    path, tokens = (
        model.write(tmp_path / "m.gguf", keys=keys, tensors={"rope_freqs.weight": factors}),
        some_tokens(50),
    )
    check_feeding(tw.LanguageModel(path).start(), tokens, model.logits(tokens, 2 * factors), [49, 50], 1e-3)


@pytest.mark.parametrize(
    ("model", "extras", "message"),
    [
        (TinyGguf("gemma"), {}, "architecture 'gemma' is not supported.*llama, qwen2, qwen3"),
        (
            TinyGguf(format="Q2_K", hidden=256, inner=256, width=64),
            {},
            "'token_embd.weight' is in Q2_K.*Q4_K_M",
        ),
        (TinyGguf(), {"keys": {"expert_count": 8}}, "mixture of experts"),
        (TinyGguf(), {"keys": {"rope.scaling.type": "longrope"}}, "'longrope' is not supported"),
        (TinyGguf(), {"keys": {"attention.head_count_kv": [2, 1]}}, "head_count_kv' is a list"),
        (TinyGguf(), {"keys": {"feed_forward_length": 32}}, r"ffn_gate.weight' is \[96, 64\], but should be"),
        (TinyGguf(), {"keys": {"block_count": 3}}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        (
            TinyGguf(),
            {"tensors": {"blk.0.extra": np.ones(4, "f4")}},
            "'blk.0.extra' is no part of a plain llama",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, model, extras, message):
    with pytest.raises(tw.Error, match=message):
        tw.LanguageModel(model.write(tmp_path / "m.gguf", **extras))


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    whole = TinyGguf().write(tmp_path / "m.gguf").read_bytes()
    for length in [4, 7, 20, 30, *np.geomspace(100, len(whole) - 40, 25, dtype=int)]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(tw.ModelError, match=r"cut.gguf' is truncated\. Download"):
            tw.LanguageModel(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>", "not a GGUF"),
        (b"version https://git-lfs", "lfs pull"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "m.gguf").write_bytes(contents)
    with pytest.raises(tw.ModelError, match=message):
        tw.LanguageModel(tmp_path / "m.gguf")


def test_a_file_is_known_by_its_start_and_a_change_to_it_is_seen(tmp_path):
    graph = open_model(TinyGguf().write(tmp_path / "sha256-0123")).to_graph(None, None)
    TinyGguf(format="Q8_0").write(tmp_path / "sha256-0123")
    with pytest.raises(tw.ModelError, match="changed while it was being read"):
        [x.constant() for node in graph.nodes for x in node.inputs if x.deferred]


def text_of(folder, vocabulary):
    return Text(language_of(read_gguf(str(TinyGguf().write(folder / "m.gguf", vocabulary))), 10))


@pytest.mark.parametrize(
    ("rule", "digits"), [("qwen2", ["1", "2"]), ("llama-bpe", ["12"]), ("smollm", ["1", "2"])]
)
def test_text_is_cut_into_words_by_the_files_rule(tmp_path, rule, digits):
    text = text_of(tmp_path, {**BYTE_PAIRS, "pre": rule})
    assert [TOKENS[n] for n in text.encode("the the12")] == ["the", "Ġthe", *digits]
    assert text.decode(text.encode("naïve 東京 🙂\r\n")) == "naïve 東京 🙂\r\n"


def test_sentence_pieces_merge_by_their_scores_and_fall_back_to_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    vocabulary = {"model": "llama", "tokens": names, "bos_token_id": 1, "eos_token_id": 2}
    vocabulary |= {"scores": [0.0] * 259 + [*pieces.values()], "token_type": [2, 3, 3] + [6] * 256 + [1] * 7}
    text = text_of(tmp_path, vocabulary)
    tokens = text.encode("abc é")
    assert [names[n] for n in tokens] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert [*text.pieces(tokens[1:], continues=False)] == ["a", "bc", " ", "é"]
    broken = [names.index(name) for name in ("▁a", "<0x0A>", "<0xE9>", "b", "<0x0A>")]
    assert "".join(text.pieces(broken, continues=True)) == " a\n\ufffdb\n"
    assert text.encode("<s>abc é", special=True) == tokens


def test_a_tokenizer_that_we_lack_leaves_the_model_to_take_tokens(tmp_path):
    with pytest.raises(tw.ModelError, match=r"takes only tokens.*the rule 'novel'"):
        text_of(tmp_path, {**BYTE_PAIRS, "pre": "novel"})


def test_every_rule_for_words_is_a_tokenizer(tmp_path):
    from tilewright.frontend.gguf.vocabulary import _SPLITS

    for rule in _SPLITS:
        file = read_gguf(str(TinyGguf().write(tmp_path / "m.gguf", {**BYTE_PAIRS, "pre": rule})))
        tokenizer = tokenizers.Tokenizer.from_str(language_of(file, 10).tokenizer)
        assert tokenizer.decode(tokenizer.encode("It's 1234 o'Clock!\n").ids) == "It's 1234 o'Clock!\n"
