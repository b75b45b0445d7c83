"""ONNX folders of language models, whose caches grow in place."""

import json

import pytest
from tiny_decoders import LAYERS, ROOM, check_feeding, onnx_decoder, onnx_logits, some_tokens, write_folder

import tilewright as tw
from tilewright import ops
from tilewright.driver import compilation_of
from tilewright.frontend import open_model, open_onnx_decoder
from tilewright.ir.index import symbols
from tilewright.ops.indexing import overwrite
from tilewright.target import parse_target


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_cache_gives_onnx_runtimes_logits(tmp_path, layer):
    model, tokens = onnx_decoder(layer), some_tokens(ROOM)
    sequence = tw.LanguageModel(write_folder(tmp_path, model), threads=2).start()
    check_feeding(sequence, tokens, onnx_logits(model, tokens), [3, 4, 5, 70, 71, ROOM], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "old", "new"),
    [("TensorScatter", f"2, {ROOM}, 16", "2, p, 16"), ("GroupQueryAttention", "2, p, 16", f"2, {ROOM}, 16")],
)
def test_a_past_may_have_room_of_a_fixed_size_or_of_any(tmp_path, layer, old, new):
    tokens, model = some_tokens(9), onnx_decoder(layer, lambda text: text.replace(old, new))
    sequence = tw.LanguageModel(write_folder(tmp_path, model), context=20).start()
    check_feeding(sequence, tokens, onnx_logits(onnx_decoder(layer), tokens), [7, 8, 9], 1e-5)


def test_a_past_that_would_be_read_after_it_has_changed_is_refused(tmp_path):
    added = "old = ReduceMax<keepdims = 0>(PAST_V)  z = Add(y, old)  logits = MatMul(z, head)"
    model = onnx_decoder("TensorScatter", lambda text: text.replace("logits = MatMul(y, head)", added))
    with pytest.raises(tw.UnsupportedError, match="reads a past apart from adding to it"):
        tw.LanguageModel(write_folder(tmp_path, model))


@pytest.mark.parametrize("layer", LAYERS)
def test_no_kernel_stores_a_copy_of_a_cache(tmp_path, layer):
    partition = compilation_of(write_folder(tmp_path, onnx_decoder(layer)), parse_target("cpu", 2)).partition
    assert not [node for node in partition.graph.nodes if node.op is overwrite or node.op is ops.concat]
    for shape in (group.output.shape for group in partition.groups):
        is_long = ROOM in shape or "position" in [var.name for var in symbols(*shape)]
        assert not (is_long and 16 in shape), shape


def test_a_file_below_the_folder_finds_its_configuration(tmp_path):
    write_folder(tmp_path, onnx_decoder("Concat"), "onnx/model_q4.onnx")
    assert open_onnx_decoder(str(tmp_path / "onnx" / "model_q4.onnx")).ports()[0][2].dims == ("capacity", 64)
    with pytest.raises(tw.ModelError, match=r"has no model.onnx. Name its .onnx file.*'onnx/model_q4.onnx'"):
        tw.LanguageModel(tmp_path)


def test_the_files_beside_the_model_decide_its_digest(tmp_path):
    before = open_model(write_folder(tmp_path, onnx_decoder("Concat"))).digest()
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + config.encode())
    assert open_model(tmp_path).digest() == before
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert open_model(tmp_path).digest() != before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("(PAST_K, kh)", "(kh, PAST_K)"), "'present.0.key' is not its past with"),
        (lambda text: text.replace("position_ids", "places_in"), "'places_in' is not one that a plain"),
        (lambda text: text.replace("logits", "hidden"), "lacks past_key_values or logits"),
    ],
)
def test_another_kind_of_model_is_refused(tmp_path, edit, message):
    with pytest.raises(tw.Error, match=message):
        tw.LanguageModel(write_folder(tmp_path, onnx_decoder("Concat", edit)))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{", "config.json of .* is not valid"),
        ("config.json", '{"text_config": null}', "no whole number for 'context_length'"),
        ("genai_config.json", json.dumps({"model": {"decoder": {"filename": "../m.onnx"}}}), "is outside"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_fault_in_the_folder_is_named(tmp_path, name, text, message):
    (write_folder(tmp_path, onnx_decoder("Concat")) / name).write_text(text)
    with pytest.raises(tw.ModelError, match=message):
        tw.LanguageModel(tmp_path)
