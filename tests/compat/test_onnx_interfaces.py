"""`onnx.backend`, and ONNX Runtime's `InferenceSession`."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_builder import Builder, one_node, randn
from small_models import classifier

import tilewright as tw
import tilewright.compat.onnxruntime as ort
from tilewright.compat import onnx_backend
from tilewright.frontend.onnx.tensors import TYPE_CODES
from tilewright.ir.expr import DTYPES, LOW_BIT_TYPES
from tilewright.target import parse_target


def two_outputs():
    b = Builder()
    x = b.input(randn(2, 3), "x", ["batch", 3])
    model = b.model(b.node("Relu", x, name="a"), b.node("ArgMax", x, axis=1, name="b"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("a:0", TensorProto.FLOAT, ["batch", 3]))
    model.graph.output[1].CopyFrom(helper.make_tensor_value_info("b:0", TensorProto.INT64, ["batch", 1]))
    helper.set_model_props(model, {"labels": "cat dog"})
    model.model_version = 3
    return model


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_session_answers_as_onnx_runtimes_does(tmp_path, as_bytes):
    onnx.save(two_outputs(), path := tmp_path / "m.onnx")

    def observed(module):
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = module.InferenceSession(
            path.read_bytes() if as_bytes else path, options, ["CPUExecutionProvider"]
        )
        results = [*session.run(None, {"x": randn(5, 3)}), *session.run(["b:0"], {"x": [[0.0, 2.0, 1.0]]})]
        return (
            [(x.dtype, x.tolist()) for x in results],
            [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())],
            session.get_providers(),
            [getattr(session.get_modelmeta(), name) for name in ort.ModelMetadata.__annotations__],
        )

    assert observed(ort) == observed(onnxruntime)


def test_a_session_names_an_unknown_output():
    with pytest.raises(tw.InputError, match="no output 'c'"):
        tw.InferenceSession(two_outputs()).run(["c"], {"x": randn(1, 3)})


def test_a_provider_is_a_target_or_is_passed_over(monkeypatch):
    model, _ = one_node("Relu", randn(4))
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is passed over"):
        assert ort.InferenceSession(model, providers=["CoreMLExecutionProvider"]).get_providers() == [
            "CPUExecutionProvider"
        ]
    targets = []
    monkeypatch.setattr(ort.providers, "parse_target", lambda _: parse_target("cuda -arch=sm_80"))
    monkeypatch.setattr(
        ort.compiled, "compile", lambda model, threads, target: targets.append(target) or tw.compile(model)
    )
    session = ort.InferenceSession(model, providers=[("CUDAExecutionProvider", {"device_id": 1})])
    assert (session.get_providers()[0], targets) == ("CUDAExecutionProvider", ["cuda -device-index=1"])


def test_the_backend_takes_inputs_in_order_or_by_name():
    prepared, x = onnx_backend.prepare(two_outputs()), randn(4, 3)
    for inputs in (x, [x], {"x": x}):
        outputs = prepared.run(inputs)
        assert outputs[0].tolist() == np.maximum(x, 0).tolist()
        assert outputs["b:0"].tolist() == x.argmax(1, keepdims=True).tolist()
    with pytest.raises(tw.InputError, match="2 inputs were given for 1"):
        prepared.run([x, x])
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")


def test_the_backend_runs_one_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([1, 5]), np.float32(3)]).y.tolist() == [1, 3]


def test_a_saved_model_in_bfloat16_loads_in_a_bare_process(tmp_path):
    tw.compile(one_node("Neg", np.ones(2, "bfloat16"))[0]).save(tmp_path / "m.tw")
    script = "import tilewright as tw; print(*tw.load('m.tw').run({'x0': [1.5, -2]}).values())"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert printed.stdout == "[-1.5 2]\n", printed.stderr


@pytest.mark.parametrize("dtype", [*DTYPES, *LOW_BIT_TYPES])
def test_each_type_has_onnxs_name(dtype):
    assert (
        ort.binding.type_text(dtype) == f"tensor({onnx.TensorProto.DataType.Name(TYPE_CODES[dtype]).lower()})"
    )


def test_a_session_opens_a_compiled_model(tmp_path):
    model, feeds = classifier("batch")
    tw.compile(model).save(path := tmp_path / "m.tw")
    loaded, compiled = ort.InferenceSession(path), ort.InferenceSession(model)
    assert (loaded.get_inputs(), loaded.get_providers()) == (compiled.get_inputs(), ["CPUExecutionProvider"])
    np.testing.assert_array_equal(loaded.run(None, feeds)[0], compiled.run(None, feeds)[0])
    with pytest.raises(tw.InputError, match="already compiled, so leave out winograd"):
        ort.InferenceSession(path, winograd=False)
    with pytest.raises(tw.ModelError, match="a compiled Tilewright model, not an ONNX file"):
        ort.InferenceSession(path.rename(tmp_path / "downloaded.bin"))
