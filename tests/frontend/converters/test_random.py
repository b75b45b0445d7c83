import math

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, one_node

import tilewright as tw

COUNT = 200_000


def draw(op_type, *inputs, **attrs):
    model, feeds = one_node(op_type, *inputs, opset=22, **attrs)
    return next(iter(tw.compile(model).run(feeds).values()))


def assert_follows(fractions):
    """Kolmogorov's test that they are uniform on [0, 1], and a test that neighbours are unrelated."""
    flat = fractions.ravel().astype(float)
    assert np.abs(np.sort(flat) - np.linspace(0, 1, flat.size)).max() < 2 / math.sqrt(flat.size)
    for lag in (1, 2, fractions.shape[-1] % flat.size or 3):
        assert abs(np.corrcoef(flat[lag:], flat[:-lag])[0, 1]) < 4 / math.sqrt(flat.size)


@pytest.mark.parametrize(("code", "dtype"), [(1, "float32"), (11, "float64"), (10, "float16")])
def test_uniform_and_normal_numbers_follow_their_distributions(code, dtype):
    flat = draw("RandomUniform", shape=[400, 500], low=-1.0, high=3.0, dtype=code)
    bell = draw("RandomNormalLike", np.zeros((400, 500), dtype), mean=1.0, scale=0.5, seed=3.0)
    assert flat.dtype == bell.dtype == dtype and flat.min() >= -1 and flat.max() < 3
    assert_follows((flat + 1) / 4)
    assert_follows(0.5 + 0.5 * np.vectorize(math.erf)((bell.astype(float) - 1) * math.sqrt(2)))


def test_uniform_numbers_like_a_float16_tensor_stay_below_1():
    assert draw("RandomUniformLike", np.zeros(COUNT, np.float16)).max() == 1 - 2**-11


@pytest.mark.slow
def test_a_gpu_draws_the_numbers_that_a_cpu_does():
    model, _ = one_node("RandomUniform", shape=[3, 70])
    cpu, gpu = (tw.compile(model, target=target) for target in ("cpu", "opencl"))
    for _ in range(2):
        np.testing.assert_array_equal(*cpu.run({}).values(), *gpu.run({}).values())


def test_bernoulli_is_true_with_the_given_chance():
    chances = np.float32([0, 0.1, 0.7, 1])
    hits = draw("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=onnx.TensorProto.BOOL)
    assert hits.dtype == bool and hits.mean(0)[[0, 3]].tolist() == [0, 1]
    np.testing.assert_allclose(hits.mean(0), chances, atol=0.004)


def test_multinomial_takes_logits_and_never_draws_an_impossible_class():
    chances = np.float32([[0, 0.2, 0, 0.5, 0.3, 0], [0.9, 0.02, 0.02, 0.02, 0.02, 0.02]])
    with np.errstate(divide="ignore"):
        samples = draw("Multinomial", np.log(chances) + 200, sample_size=COUNT)
    shares = np.array([np.bincount(row, minlength=6) for row in samples]) / COUNT
    assert samples.dtype == np.int32 and not shares[chances == 0].any()
    np.testing.assert_allclose(shares, chances, atol=0.004)


def test_each_node_seed_and_run_has_its_own_numbers_and_a_loaded_model_repeats_them(tmp_path):
    def runs(model):
        return np.array([[*model.run({"x": np.zeros(1000, np.float32)}).values()] for _ in range(2)])

    def compiled(seed):
        b = Builder()
        x = b.input(np.float32([0]), "x", ["n"])
        return tw.compile(b.model(*(b.node("RandomUniformLike", x, seed=seed) for _ in range(2))))

    model = compiled(1.0)
    first, other = runs(model), runs(compiled(1.5))
    correlations = np.corrcoef(np.concatenate([first, other]).reshape(8, -1))
    assert np.abs(correlations - np.eye(8)).max() < 0.13
    assert [spec.name for spec in model.inputs] == ["x"]
    model.save(tmp_path / "model.tw")
    np.testing.assert_array_equal(runs(tw.load(tmp_path / "model.tw")), first)


def test_each_trip_of_a_loop_draws_anew():
    body, b = Builder(), Builder()
    body.input(np.int64(0), "trip"), body.input(np.True_, "going")
    inner = body.model(body.node("Identity", "going", name="again"), body.node("RandomNormal", shape=[50]))
    (stack,) = (
        tw.compile(b.model(b.node("Loop", 20, np.True_, body=inner.graph, name="loop"))).run({}).values()
    )
    assert stack.shape == (20, 50) and len(np.unique(stack)) == stack.size
