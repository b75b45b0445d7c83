"""A language model whose cache is in a GPU's memory."""

import copy

import numpy as np
import pytest
from fake_drivers import fake_driver
from tiny_decoders import (
    TOKENS,
    TinyGguf,
    check_feeding,
    onnx_decoder,
    onnx_logits,
    some_tokens,
    write_folder,
)

import tilewright as tw

pytestmark = pytest.mark.slow

TINY = TinyGguf(layers=2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return TINY.write(tmp_path_factory.mktemp("language") / "m.gguf")


@pytest.fixture(scope="module")
def saved(path):
    tw.LanguageModel(path, target="opencl").save(path.with_suffix(".tw"))
    return path.with_suffix(".tw")


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr("tilewright.language.model._FIRST_ROWS", 4)


def greedy(lm, count):
    sequence = lm.start()
    "".join(sequence.generate([9, 8, 7], max_tokens=count + 1, temperature=0))
    return list(sequence.tokens[3:])


def test_opencl_generates_the_cpus_tokens_from_four_bits(path, saved):
    tokens = greedy(tw.LanguageModel(saved), 12)
    assert len(tokens) == 12 and tokens == greedy(tw.LanguageModel(path), 12)


def test_sequences_keep_their_own_caches_as_those_grow(saved, small_caches):
    lm, tokens = tw.LanguageModel(saved), some_tokens(70)
    sequence, expected = lm.start(), TINY.logits(tokens)
    check_feeding(sequence, tokens, expected, [3, 4, 5, 40], 2e-3)
    branch = copy.copy(sequence)
    branch.feed([5, 6])
    branch.truncate(40)
    for each in (sequence, branch):
        check_feeding(each, tokens[40:], expected[40:], [1, 29, 30], 2e-3)


def test_a_cache_of_a_fixed_capacity_starts_as_zeros(tmp_path):
    model, tokens = onnx_decoder("TensorScatter"), some_tokens(20)
    with fake_driver("metal"):  # whose new memory is not zeros
        sequence = tw.LanguageModel(write_folder(tmp_path, model), target="metal").start()
        sequence.feed(tokens[:1])
        assert np.count_nonzero(sequence._state.numpy()) == sequence._state.shape[1]
        check_feeding(sequence, tokens[1:], onnx_logits(model, tokens)[1:], [3, 4, 19], 1e-4)


def test_a_float32_cache_works_in_half_precision(tmp_path):
    """The last token's row is then a guarded load under two casts, which cancel as it is lowered."""
    model, tokens = onnx_decoder("GroupQueryAttention"), some_tokens(5)
    with fake_driver("metal"):
        tw.compile(write_folder(tmp_path, model), target="metal", precision="float16").save(tmp_path / "m.tw")
        check_feeding(
            tw.LanguageModel(tmp_path / "m.tw").start(), tokens, onnx_logits(model, tokens), [3, 5], 5e-3
        )


def test_a_decode_step_on_cuda_makes_nothing_and_copies_only_the_token_and_its_logits(path):
    tokens = some_tokens(14)
    expected = TINY.logits(tokens)
    with fake_driver("cuda") as gpu:
        sequence = tw.LanguageModel(path, target="cuda").start()
        check_feeding(sequence, tokens, expected, [9, 10], 2e-3)
        held, graphs, updates = set(gpu.live), len(gpu.api.graphs), gpu.api.updates
        gpu.copied.clear()
        for name in ("cuMemAlloc", "cuMemHostAlloc", "cuStreamCreate", "cuGraphCreate", "cuMemcpyDtoDAsync"):
            setattr(gpu.api, name, None)
        check_feeding(sequence, tokens[10:], expected[10:], [1, 2, 3, 4], 2e-3)
        assert (set(gpu.live), len(gpu.api.graphs)) == (held, graphs)
        # The last byte says whether the token was in the vocabulary.
        assert gpu.copied == [("in", 8), ("out", 4 * len(TOKENS)), ("out", 1)] * 4
        assert 0 < gpu.api.updates - updates < 4 * len(gpu.api.graphs[-1]) / 2
        del sequence
        assert not gpu.held()


def test_a_state_in_the_hosts_memory_is_changed_in_place_too(saved):
    model, tokens = tw.load(saved), some_tokens(5)
    state, expected = np.zeros(model.inputs[-1].shape_with([7]), np.float16), TINY.logits(tokens)
    model.run({"tokens": tokens[:4], "position": 0, "state": state})
    logits = model.run({"tokens": tokens[4:], "position": 4, "state": state.copy()})["logits"]
    np.testing.assert_allclose(logits, expected[4], atol=2e-3 * np.abs(expected).max())
