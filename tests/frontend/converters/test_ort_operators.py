"""The operators in files that ONNX Runtime has optimised, and those of old files."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_builder import Builder, assert_same, check_runs, one_node, poisoned, randn, run_model
from small_models import classifier

import tilewright as tw
from tilewright.driver import compilation_of
from tilewright.ops.block_formats import FORMATS
from tilewright.target import parse_target

RNG = np.random.default_rng(0)
MASKS = {
    "none": None,
    "lengths": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 2]),
    "keys": np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]),
    "pairs": np.maximum(RNG.integers(0, 2, (2, 5, 5)), np.eye(5)).astype(np.int32),
}


def contributed(op_type, *inputs, outputs=1, constants=(), dynamic=True, **attrs):
    """(model, feeds). Any size of 2 or 5 at the front of an input is left open."""
    b, names = Builder(17), []
    for position, x in enumerate(inputs):
        if x is None or position in constants:
            names.append("" if x is None else b.constant(x))
        else:
            dims = [{2: "batch", 5: "tokens"}.get(n, n) if dynamic else n for n in x.shape]
            names.append(b.input(x, dims=dims))
    results = b.node(op_type, *names, outputs=outputs, domain="com.microsoft", **attrs)
    model = b.model(*([results] if outputs == 1 else results))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, b.feeds


def check(*arguments, tolerance=1e-5, **keywords):
    check_runs(*contributed(*arguments, **keywords), tolerance=tolerance)


def by_formula(expected, *arguments, **keywords):
    """For what ONNX Runtime runs only on a GPU."""
    assert_same(run_model(*contributed(*arguments, dynamic=False, **keywords))[0], expected.astype("f"))


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_kind_of_mask(mask):
    check(
        "Attention", randn(2, 5, 12), randn(12, 36) / 3, randn(36), MASKS[mask], constants=(1, 2), num_heads=3
    )


def test_attention_with_a_bias_a_scale_and_wider_values():
    inputs = randn(2, 5, 12), randn(12, 42) / 3, randn(42), MASKS["keys"], None, randn(1, 3, 5, 5)
    check("Attention", *inputs, constants=(1, 2), num_heads=3, qkv_hidden_sizes=[12, 12, 18], scale=0.3)


@pytest.mark.parametrize("filter_value", [-10000.0, float(np.finfo("f").min)])
def test_causal_attention_with_a_past_and_padding_on_the_left(filter_value):
    mask = np.int32([[1] * 8, [0, 0] + [1] * 6])
    inputs = randn(4, 5, 12), randn(12, 36) / 3, randn(36), np.tile(mask, (2, 1)), randn(2, 4, 3, 3, 4)
    attrs = {"num_heads": 3, "unidirectional": 1, "mask_filter_value": filter_value}
    check("Attention", *inputs, constants=(1, 2), outputs=2, dynamic=False, **attrs)
    check(
        "Attention", *inputs[:3], np.int32([[0, 0, 1, 1, 1]] * 4), constants=(1, 2), tolerance=1e-3, **attrs
    )


@pytest.mark.parametrize("scales", [np.float32(0.01), np.linspace(0.005, 0.01, 36, dtype="f")])
def test_quantised_attention(scales):
    x, weights = RNG.integers(0, 256, (2, 5, 12), np.uint8), RNG.integers(-60, 60, (12, 36), np.int8)
    zeros = np.array(120, np.uint8), np.zeros(scales.shape, np.int8)
    inputs = x, weights, randn(36), np.array(0.02, "f"), scales, MASKS["keys"], *zeros
    check("QAttention", *inputs, constants=(1, 2, 4, 7), num_heads=3)


@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "pairs"])
def test_multi_head_attention_across_two_sequences(mask):
    given = MASKS[mask][:, :4] if mask == "pairs" else MASKS[mask]
    inputs = randn(2, 4, 12), randn(2, 5, 12), randn(2, 5, 18), randn(42), given, randn(2, 1, 4, 5)
    check("MultiHeadAttention", *inputs, constants=(3,), num_heads=3)


def test_multi_head_attention_with_cached_keys():
    q, k, v, cache = randn(2, 1, 12), -randn(2, 1, 12), 2 * randn(2, 1, 12), randn(2, 3, 5, 4)
    check("MultiHeadAttention", q, k, v, randn(36), None, None, cache, -cache, outputs=3, num_heads=3)
    check("MultiHeadAttention", q, cache, -cache, randn(36), num_heads=3)
    q = randn(2, 4, 12)
    check(
        "MultiHeadAttention",
        q,
        -q,
        q,
        None,
        None,
        None,
        cache,
        -cache,
        outputs=3,
        num_heads=3,
        unidirectional=1,
    )


def test_packed_queries_keys_and_values_are_the_same_as_apart():
    packed = randn(2, 5, 3, 3, 4)
    q, k, v = (np.ascontiguousarray(packed[:, :, :, n].reshape(2, 5, 12)) for n in range(3))
    (expected,) = run_model(*contributed("MultiHeadAttention", q, k, v, num_heads=3))
    by_formula(expected, "MultiHeadAttention", packed, num_heads=3)
    by_formula(expected, "MultiHeadAttention", q, packed[:, :, :, 1:].copy(), num_heads=3)


@pytest.mark.parametrize("mask", ["lengths", "keys"])
def test_fused_attention_becomes_our_own_fused_attention(mask):
    model, _ = contributed(
        "Attention", randn(2, 5, 64), randn(64, 192), randn(192), MASKS[mask], constants=(1, 2), num_heads=2
    )
    groups = compilation_of(model, parse_target("cpu")).partition.groups
    assert [bool(group.chained) for group in groups if group.anchor] == [False, True]


@pytest.mark.parametrize("positions", [None, np.int32([[4, 3, 2, 1, 0]])])
def test_embeddings_with_their_norm(positions):
    ids, tables = RNG.integers(0, 30, (2, 5), np.int32), (randn(30, 8), randn(10, 8), randn(3, 8))
    inputs = ids, ids % 3, *tables, randn(8), -randn(8), MASKS["keys"], positions
    model, feeds = contributed(
        "EmbedLayerNormalization", *inputs, constants=range(2, 7), outputs=3, epsilon=1e-5
    )
    with pytest.raises(tw.InputError, match="an id is out of range"):
        check_runs(model, feeds).run(feeds | {"x0": ids + 30})


def test_quantised_embeddings():
    ids = RNG.integers(0, 30, (2, 5), np.int32)
    tables = [RNG.integers(0, 256, shape, np.uint8) for shape in ((30, 8), (10, 8), (3, 8), 8, 8)]
    scales, zeros = (
        [np.array(k / 100, "f") for k in range(1, 6)],
        [np.array(100 + k, np.uint8) for k in range(5)],
    )
    inputs = ids, ids % 3, *tables, MASKS["keys"], *scales, *zeros
    check(
        "QEmbedLayerNormalization", *inputs, constants=(*range(2, 7), *range(8, 18)), outputs=2, epsilon=1e-5
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    caches, positions = (randn(20, 4), -randn(20, 4)[::-1]), RNG.integers(0, 20, (2, 5))
    check("RotaryEmbedding", randn(2, 5, 24), positions, *caches, constants=(2, 3), interleaved=interleaved)
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": 8, "num_heads": 3}
    check("RotaryEmbedding", randn(2, 3, 5, 12), np.array([7]), *caches, constants=(2, 3), **attrs)


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_has_t5s_buckets(both_ways):
    table = np.tile(np.arange(32, dtype="f"), 2).reshape(32, 2)  # each head's row is the bucket's number
    attrs = {"max_distance": 128, "is_bidirectional": both_ways, "dynamic": False, "constants": (0, 1, 2)}
    (y,) = run_model(*contributed("RelativePositionBias", table, np.array(200), np.array(200), **attrs))
    behind = {0: 0, 7: 7, 12: 9, 20: 10, 199: 15} if both_ways else {0: 0, 15: 15, 20: 17, 199: 31}
    assert {n: y[0, 1, n, 0] for n in behind} == behind
    assert y[0, 0, 0, 12] == (25 if both_ways else 0)


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_convolution_with_a_residual_and_an_activation(activation, numbers):
    attrs = {"activation": activation, "pads": [1] * 4} | ({"activation_params": numbers} if numbers else {})
    check(
        "FusedConv",
        randn(1, 3, 6, 6),
        randn(4, 3, 3, 3),
        randn(4),
        randn(1, 4, 6, 6),
        constants=(1, 2),
        **attrs,
    )


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        ("Relu", {}),
        ("Elu", {"alpha": 0.5}),
        ("Selu", {"alpha": 1.5, "gamma": 1.1}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
    ],
)
def test_a_gemm_with_an_activation(activation, numbers):
    attrs = {f"activation_{name}": x for name, x in numbers.items()}
    check("FusedGemm", randn(5, 8), randn(3, 8), randn(3), transB=1, activation=activation, **attrs)


def test_layers_with_their_channels_last():
    x, one, zero = RNG.integers(0, 256, (1, 6, 7, 3), np.uint8), np.array(0.02, "f"), np.array(128, np.uint8)
    check("NhwcMaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    weights = RNG.integers(100, 156, (4, 3, 3, 3), np.uint8)
    check(
        "QLinearConv", x, one, zero, weights, one, zero, 4 * one, zero, constants=range(1, 8), channels_last=1
    )
    x, weights = randn(1, 3, 6, 7), randn(4, 3, 3, 3)
    (y,) = run_model(*one_node("Conv", x, weights))
    by_formula(y.transpose(0, 2, 3, 1), "NhwcConv", *(v.transpose(0, 2, 3, 1).copy() for v in (x, weights)))


def test_the_fusions_for_diffusion_models():
    x, skip, scale, bias = randn(1, 3, 4, 6), randn(1, 6), randn(6), -randn(6)[::-1]
    groups = (x + skip + bias).astype("d").reshape(12, 2, 3)
    normal = (groups - groups.mean((0, 2), keepdims=True)) / np.sqrt(groups.var((0, 2), keepdims=True) + 1e-5)
    y = normal.reshape(x.shape) * scale + bias
    by_formula(y / (1 + np.exp(-y)), "SkipGroupNorm", x, scale, bias, skip, bias, groups=2, activation=1)
    by_formula(y, "GroupNorm", x + skip + bias, scale, bias, groups=2, activation=0)
    by_formula(x + bias - x / 2, "BiasAdd", x, bias, -x / 2)
    (gate,) = run_model(*one_node("Gelu", (x + bias)[..., 3:].copy()))
    by_formula((x + bias)[..., :3] * gate, "BiasSplitGelu", x, bias)
    weights = np.exp(x + skip)
    by_formula(weights / weights.sum(-1, keepdims=True), "BiasSoftmax", x, skip, axis=3, is_inner_broadcast=0)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_a_matmul_with_bitsandbytes_weights(quant_type):
    inputs = randn(5, 24), RNG.integers(0, 256, 36, np.uint8), abs(randn(5)) + 1
    check("MatMulBnb4", *inputs, constants=(1, 2), K=24, N=3, block_size=16, quant_type=quant_type)


def test_operators_that_onnx_runtime_had_first():
    check("ExpandDims", randn(3, 4), np.array(-1, np.int32), constants=(1,))
    check("Range", np.array(1), np.array(7))
    check("GatherND", randn(3, 4), np.array([[0, 1], [2, 3], [1, 1]]), dynamic=False)
    check("Trilu", randn(3, 4), upper=0)
    check("GridSample", randn(1, 3, 4, 4), randn(1, 3, 3, 2) / 2, dynamic=False, mode="bilinear")
    check("Pad", randn(3, 4), np.array([1, 0, 0, 3]), constants=(1,))
    check("TransposeMatMul", randn(3, 4), randn(3, 6), transA=1, alpha=0.5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs"),
    [
        ("ImageScaler", (), {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Affine", (), {"alpha": 0.5, "beta": 2.0}),
        ("Crop", (), {"border": [1, 2, 0, 1]}),
        ("Crop", (), {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("ParametricSoftplus", (), {"alpha": 0.5, "beta": 2.0}),
        ("ScaledTanh", (), {"alpha": 0.5, "beta": 2.0}),
        ("Scale", (), {"scale": 3.0}),
        ("DynamicSlice", ([1], [4], [2]), {}),
        ("ThresholdedRelu", (), {"alpha": 0.5}),
    ],
)
def test_the_experiments_of_old_opsets(op_type, inputs, attrs):
    check_runs(*one_node(op_type, randn(2, 3, 6, 7), *inputs, opset=7, **attrs))


def test_an_opset_before_7_is_taken_only_where_it_means_the_same():
    check_runs(*one_node("Transpose", randn(2, 3), opset=1))
    with pytest.raises(tw.UnsupportedError, match="opset 6, and 7 to"):
        tw.compile(one_node("Add", randn(2, 3), randn(2), opset=6, broadcast=1, axis=0)[0])


@pytest.mark.parametrize("name", FORMATS)
def test_each_block_format_decodes_as_onnx_defines_it(name):
    numbers, nbytes = FORMATS[name].numbers, FORMATS[name].nbytes
    data = RNG.integers(0, 256, 24 * nbytes, np.uint8)
    model, feeds = one_node("DequantizePacked", data, opset=29, format=f"gguf:{name}", shape=[3, 8 * numbers])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run_model(model, feeds)[0], expected)


def saved_by_onnx_runtime(path, level):
    model, feeds = classifier("batch")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    return feeds, onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def test_a_file_that_onnx_runtime_optimised_gives_its_answer(tmp_path):
    feeds, expected = saved_by_onnx_runtime(tmp_path / "m.onnx", "ORT_ENABLE_EXTENDED")
    assert "FusedConv" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert_same([*poisoned(tmp_path / "m.onnx").run(feeds).values()], expected)


def test_files_that_only_onnx_runtime_can_run_are_named(tmp_path):
    saved_by_onnx_runtime(tmp_path / "m.ort", "ORT_ENABLE_BASIC")
    with pytest.raises(tw.UnsupportedError, match=r"own \.ort format.*Use the \.onnx file"):
        tw.compile(tmp_path / "m.ort")
    model, _ = one_node("ReorderInput", randn(1, 16, 2, 2), domain="com.microsoft.nchwc")
    with pytest.raises(tw.UnsupportedError, match=r"nchwc.*ORT_ENABLE_EXTENDED"):
        tw.compile(model)


def test_the_scales_of_an_integer_matmul_may_come_in_either_order():
    a, b = RNG.integers(0, 99, (3, 4), np.uint8), RNG.integers(-9, 9, (4, 3), np.int8)
    for scales in ((np.array(0.5, "f"), np.float32([1, 2, 3])), (np.float32([1, 2, 3]), np.array(0.5, "f"))):
        check("MatMulIntegerToFloat", a, b, *scales, constants=(1,))


@pytest.mark.parametrize("queries", [1, 2])
def test_a_causal_mask_over_more_keys_than_queries_starts_at_the_first(queries):
    check(
        "MultiHeadAttention",
        randn(3, queries, 12),
        randn(3, 5, 12),
        -randn(3, 5, 12),
        num_heads=3,
        unidirectional=1,
    )


@pytest.mark.parametrize("attrs", [{"across_channels": 1}, {"across_channels": 0, "normalize_variance": 0}])
def test_the_first_mean_variance_normalisation(attrs):
    check_runs(
        *one_node(
            "MeanVarianceNormalization", randn(2, 3, 4, 5), opset=8, **{"normalize_variance": 1, **attrs}
        )
    )
