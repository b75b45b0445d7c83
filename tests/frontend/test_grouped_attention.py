"""GroupQueryAttention as a plain model, against ONNX Runtime."""

import numpy as np
import pytest
from back_ends import GPUS, run_on
from onnx_builder import assert_same, check_runs, parsed, randn, run_onnxruntime

import tilewright as tw

ANGLES = np.outer(np.arange(200), 1e3 ** -np.arange(0, 1, 1 / 8))


def attention(attributes="", operands="q, k, v", more="", sizes=("b", "s", "p"), **constants):
    batch, tokens, past = sizes
    declared = ", ".join(f"float[{batch}, {tokens}, {n}] {name}" for name, n in zip("qkv", (192, 64, 64)))
    return parsed(
        f"""g ({declared}, float[{batch}, 2, {past}, 32] pk, float[{batch}, 2, {past}, 32] pv,
               int32[{batch}] lasts, int32 total) => (y, keys, values) {{
            qkv = Concat<axis = 2>(q, k, v)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 6, kv_num_heads = 2{attributes}>(
                {operands}, pk, pv, lasts, total{more})
        }}""",
        **constants,
    )


def feeds(tokens, past, batch=1, room=None):
    q, k, v = np.split(randn(batch, tokens, 320), [192, 256], axis=2)
    pk, pv = np.zeros((2, batch, 2, room or past, 32), np.float32)
    pk[:, :, :past], pv[:, :, :past] = randn(2, batch, 2, past, 32)
    lasts, total = np.full(batch, past + tokens - 1, np.int32), np.array(past + tokens, np.int32)
    return {"q": q, "k": k, "v": v, "pk": pk, "pv": pv, "lasts": lasts, "total": total}


TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
MODELS = {
    "plain": attention(),
    "packed and rotated": attention(", do_rotary = 1", 'qkv, "", ""', ", cos, sin", **TABLES),
    "interleaved": attention(
        ", do_rotary = 1, rotary_interleaved = 1, scale = 0.3", more=", cos, sin", **TABLES
    ),
    "window and cap": attention(", local_window_size = 20, softcap = 2.0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_prompts_and_steps_are_onnx_runtimes(name):
    runs = [feeds(1, 0), feeds(70, 0, batch=2), feeds(1, 64, batch=2), feeds(17, 130), feeds(1, 5, room=90)]
    check_runs(MODELS[name], *runs)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 6])
def test_a_bias_is_added_to_the_scores(heads):
    model = attention(", softcap = 3.0", more=', "", "", "", bias')
    model.graph.input.extend(parsed(f"g (float[1, {heads}, s, t] bias) => (y) {{}}").graph.input)
    check_runs(
        model, *({**feeds(n, past), "bias": randn(1, heads, n, past + n)} for n, past in ((20, 0), (1, 70)))
    )


@pytest.mark.slow
def test_each_head_of_the_queries_and_keys_is_normalised_first():
    fed, scales = feeds(3, 4), dict(zip("qk", randn(2, 32)))
    model = attention(more=', "", "", "", "", "", "", "", a, b', a=scales["q"], b=scales["k"])
    found = tw.compile(model).run(fed)
    for name, scale in scales.items():
        heads = fed[name].reshape(-1, 32)
        fed[name] = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 1e-6) * scale).reshape(1, 3, -1)
    assert_same(list(found.values()), run_onnxruntime(MODELS["plain"], fed))


@pytest.mark.slow
def test_samples_of_a_batch_have_lengths_of_their_own():
    fed = feeds(1, 70, batch=2, room=80)
    fed["lasts"][0] = 3
    for name in ("pk", "pv"):
        fed[name][0, :, 3:] = np.nan  # what a sample has not reached is never read
    model = tw.compile(MODELS["plain"])
    assert_same(model.run(fed)["y"], run_onnxruntime(MODELS["plain"], fed)[0])
    with pytest.raises(tw.InputError, match="an entry of seqlens_k is out of range"):
        model.run({**fed, "lasts": np.int32([3, 71])})


@pytest.mark.slow
@pytest.mark.parametrize("back_end", GPUS)
def test_on_a_gpu(back_end, tmp_path):
    model, fed = attention(sizes=(1, 3, 66)), feeds(3, 66)
    del fed["total"], model.graph.input[-1]
    model.graph.initializer.extend(parsed("g () => (y) {}", total=np.int32(69)).graph.initializer)
    expected = run_onnxruntime(model, fed)
    assert_same(list(run_on(back_end, model, fed, expected, tmp_path)), expected)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (attention(", smooth_softmax = 1"), "smooth_softmax"),
        (attention(more=', "", "", "", "", a', a=randn(6)), "head_sink"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(model, name):
    with pytest.raises(tw.UnsupportedError, match=f"{name} is not supported"):
        tw.compile(model)
