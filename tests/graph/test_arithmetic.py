"""`precision` on a CPU."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from back_ends import run_in_qemu
from host_targets import TARGETS
from onnx_builder import assert_same, parsed, randn, run_onnxruntime

import tilewright as tw
from tilewright.compiler import compile_graph, run_passes
from tilewright.driver import compilation_of, compile_program
from tilewright.frontend import open_model
from tilewright.graph.layers import Mixture
from tilewright.options import Options
from tilewright.runtime import read_program
from tilewright.runtime.host import host_features
from tilewright.target import parse_target

pytestmark = pytest.mark.filterwarnings("ignore:the precision")
INT16 = Options(precision="int16")


def layer(weights, rows="2, t"):
    return parsed(f"g (float[{rows}, {len(weights)}] x) => (y) {{ y = MatMul(x, w) }}", w=weights)


def convolution(weights, attributes="", sizes="n, 256, 14, 14"):
    return parsed(
        f"g (float[{sizes}] x) => (y) {{ y = Conv{attributes}(x, w, b) }}", w=weights, b=randn(len(weights))
    )


def in_int16(model, target="cpu"):
    program = compile_program(model, parse_target(target, 2), INT16)
    assert {"int16_matmul", "integer_conv"} & {x for kernel in program.kernels for x in kernel.operators}
    return program.engine()


def anchors(model, target):
    groups = compilation_of(model, parse_target(f"llvm -mcpu={target}", 2), INT16).partition.groups
    return {group.anchor.op.__name__ for group in groups if group.anchor} & {
        "conv",
        "matmul",
        "integer_conv",
        "int16_matmul",
    }


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_each_row_of_a_matmul_is_close_whatever_its_size(target):
    weights, x = randn(301, 200) * np.geomspace(1e-3, 1e3, 200, dtype=np.float32), randn(2, 9, 301)
    x *= np.float32([1, 1e-28, 1e-19, 1e19, 1e30, 0, 1, 1, 1])[:, None]
    x[:, 6, 7], x[:, 7, 1:] = 1e4, 0
    exact = np.float64(x) @ weights
    bound = np.linalg.norm(np.float64(x), axis=2, keepdims=True) * np.linalg.norm(weights, axis=0)
    assert (np.abs(in_int16(layer(weights), target).run({"x": x})["y"] - exact) <= 1e-4 * bound).all()


@pytest.mark.slow
@pytest.mark.parametrize("depth", [64, 20_000])
def test_sums_cannot_overflow_where_a_row_is_parallel_to_a_column(depth):
    weights = np.concatenate([np.ones((depth, 1), np.float32), randn(depth, 127)], axis=1)
    x = np.stack([weights.T[:8], -weights.T[:8]])
    assert_same(in_int16(layer(weights)).run({"x": x})["y"], np.float32(np.float64(x) @ weights), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so_and_in_its_own_row(bad):
    x = randn(2, 4, 256)
    x[0, 1, 200], x[1, 2] = bad, 0
    x[1, 2, 3] = bad
    y = in_int16(layer(randn(256, 256))).run({"x": x})["y"]
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(x).all(2, keepdims=True).repeat(256, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        (1, ""),
        (1, "<strides = [2, 2]>"),
        (1, "<pads = [1, 0, 0, 2]>"),
        (3, "<strides = [2, 2], pads = [1, 1, 1, 1]>"),
    ],
)
def test_a_convolution_is_close(taps, attributes):
    model, x = convolution(randn(200, 256, taps, taps), attributes), randn(2, 256, 14, 14)
    engine, (expected,) = in_int16(model), run_onnxruntime(model, {"x": x})
    assert_same(engine.run({"x": x})["y"], expected, 1e-3)
    x[0, 5, 4, 4] = np.nan
    y, (expected,) = engine.run({"x": x})["y"], run_onnxruntime(model, {"x": x})
    assert np.isnan(y[np.isnan(expected)]).all()
    assert_same(y[1], expected[1], 1e-3)


def test_a_layer_that_would_not_gain_stays_in_float32():
    wide = layer(randn(256, 256))
    assert anchors(wide, "icelake-server") == anchors(wide, "znver3") == {"int16_matmul"}
    assert anchors(wide, "neoverse-n1") == {"matmul"}  # it has no dot product of 16 bits
    assert anchors(layer(randn(2048, 4)), "icelake-server") == {"matmul"}
    assert anchors(convolution(randn(64, 64, 3, 3), sizes="1, 64, 56, 56"), "icelake-server") == {"conv"}
    assert anchors(layer(np.full((256, 256), np.inf, np.float32)), "icelake-server") == {"matmul"}


@pytest.mark.parametrize(("precision", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_weights_are_rounded_to_16_bits_unless_those_cannot_hold_them(precision, dtype):
    weights, feeds = randn(128, 96), {"x": randn(2, 3, 128)}
    y = tw.compile(layer(weights, "2, 3"), precision=precision).run(feeds)["y"]
    assert_same(y, feeds["x"] @ weights.astype(dtype).astype(np.float32))
    for scale in (np.float32(1e6), np.float32(1e-7), np.float32([1] + [1e-9] * 95)):
        y = tw.compile(layer(weights * scale, "2, 3"), precision=precision).run(feeds)["y"]
        assert_same(y / scale, feeds["x"] @ weights, 5e-3)


def test_a_precision_that_a_device_lacks_is_refused():
    with pytest.raises(tw.UnsupportedError, match=r"'int16' is not supported on .*: float32, float16"):
        compile_program(layer(randn(4, 4)), parse_target("nvidia/nvidia-t4"), INT16)
    with pytest.raises(tw.InputError, match="one of 'float32', 'float16', 'bfloat16', 'int16', not 'int4'"):
        tw.compile(layer(randn(4, 4)), precision="int4")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("arithmetic", "model", "x"),
    [
        ("weights8", layer(randn(200, 70)), randn(2, 9, 200)),
        ("int8", layer(randn(200, 70)), randn(2, 9, 200)),
        ("int8", convolution(randn(40, 256, 3, 3), "<pads = [1, 1, 1, 1]>"), randn(2, 256, 14, 14)),
        ("int8", convolution(randn(40, 256, 1, 1), "<strides = [2, 2]>"), randn(2, 256, 14, 14)),
    ],
    ids=["weights", "matmul", "window", "pointwise"],
)
def test_a_layer_in_bytes_is_close_and_keeps_a_nan(arithmetic, model, x, target):
    device, graph = parse_target(target, 2), partial(open_model(model).to_graph, None, None)
    (found,) = run_passes(graph(), device, tuned=Mixture({})).layers.values()
    engine = compile_graph(graph(), device, tuned=Mixture({found.key: arithmetic})).engine()
    (expected,) = run_onnxruntime(model, {"x": x})
    error = np.abs(engine.run({"x": x})["y"] - expected).max() / np.abs(expected).max()
    assert (1e-3 < error < 3e-2) if arithmetic in found.offered else error < 1e-5
    x = x.copy()
    for x.flat[0] in (np.nan, np.inf) if arithmetic in set(found.offered) & {"int8"} else (np.nan,):
        assert np.isnan(engine.run({"x": x})["y"].flat[0])


@pytest.mark.slow
def test_an_empty_image_gives_the_bias():
    model = convolution(randn(256, 256, 3, 3), "<pads = [2, 2, 2, 2], strides = [2, 2]>", "1, 256, h, w")
    y = in_int16(model).run({"x": np.zeros((1, 256, 0, 4), np.float32)})["y"]
    np.testing.assert_array_equal(y[0, :, 0, 0], randn(256))


def test_a_precision_that_changes_nothing_says_so_and_a_saved_model_knows_its_own(tmp_path):
    with pytest.warns(UserWarning, match="int16 changes nothing"):
        tw.compile(layer(randn(256, 256) * 1e35), precision="int16")
    tw.compile(layer(randn(256, 256)), precision="bfloat16").save(tmp_path / "m.tw")
    assert read_program(tmp_path / "m.tw").precision == "bfloat16"


def test_rounding_joins_the_norm_before_it():
    model = parsed(
        "g (float[1, 64, 256] x) => (y) { n = LayerNormalization(x, s)  y = MatMul(n, w) }",
        s=randn(256),
        w=randn(256, 256),
    )
    groups = compilation_of(model, parse_target("llvm -mcpu=znver3", 2), INT16).partition.groups
    assert [group.nodes[-1].op.__name__ for group in groups] == ["int16_rows", "int16_matmul"]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


BFLOAT16_LAYERS = {
    "bfmmla": (partial(layer, rows="3, t"), randn(256, 203), randn(3, 7, 256)),
    "bfdot": (partial(layer, rows="3, 7"), randn(255, 203), randn(3, 7, 255)),
    "window": (
        partial(convolution, attributes="<strides = [2, 2], pads = [1, 1, 1, 1]>"),
        randn(72, 256, 3, 3),
        randn(1, 256, 14, 14),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", BFLOAT16_LAYERS)
def test_bfloat16_is_multiplied_by_the_instruction_where_there_is_one(case, tmp_path):
    make, weights, x = BFLOAT16_LAYERS[case]
    model, (expected,) = make(weights), run_onnxruntime(make(rounded(weights)), {"x": rounded(x)})

    def program_for(chip):
        return compile_program(model, parse_target(f"llvm -mcpu={chip}", 2), Options(precision="bfloat16"))

    def instructions(chip):
        return {kernel.arithmetic for kernel in program_for(chip).kernels} - {""}

    assert instructions("neoverse-v1") == {"bfdot" if case == "bfdot" else "bfmmla"}
    assert instructions("znver4") == {"vdpbf16ps"} and instructions("sapphirerapids") == {"float32"}
    emulated = "neoverse-v1", "aarch64", "max"
    (got,) = run_in_qemu(model, {"x": x}, [expected], tmp_path, *emulated, precision="bfloat16")
    assert_same(got, expected)
    if host_features().issuperset(parse_target("llvm -mcpu=znver4").required_features):
        assert_same(program_for("znver4").engine().run({"x": x})["y"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "sizes", "x", "weights"),
    [
        ("MatMulInteger", "t, 72", (13, 72), (72, 37)),
        ("MatMulInteger", "t, 72", (1, 72), (72, 37)),
        ("MatMulInteger", "7, 1032", (7, 1032), (1032, 18)),
        ("ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>", "1, 24, 9, 9", (1, 24, 9, 9), (20, 24, 3, 3)),
        ("ConvInteger", "1, 32, h, 3", (1, 32, 5, 3), (48, 32, 1, 1)),
    ],
)
def test_smmla_gives_exact_sums(node, sizes, x, weights, tmp_path):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-128, 128, shape).astype(np.int8) for shape in (x, weights))
    model = parsed(f"g (int8[{sizes}] x) => (y) {{ y = {node}(x, w) }}", w=weights)
    program = compile_program(model, parse_target("llvm -mcpu=neoverse-v1", 2))
    assert "smmla" in {kernel.arithmetic for kernel in program.kernels}
    expected = tw.compile(model).run({"x": x})["y"]
    (got,) = run_in_qemu(model, {"x": x}, [expected], tmp_path, "neoverse-v1", "aarch64", "max")
    np.testing.assert_array_equal(got, expected)
