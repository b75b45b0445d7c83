"""The rest of ONNX Runtime's interface: options, feeds, binding, profiling and errors."""

import gc
import json
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_builder import assert_same, parsed, randn

import tilewright as tw
import tilewright.compat.onnxruntime as ort
from tilewright.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from tilewright.runtime import cpu

LAYER = "g (float[batch, 4] x) => (float[batch, 300] y) { y = MatMul(x, w) }"
X, W = randn(3, 4), randn(4, 300)


def layer():
    return parsed(LAYER, w=W)


def like_onnx_runtime(source, *feeds, configure=lambda module, options: None):
    sessions = []
    for module in (ort, onnxruntime):
        options = module.SessionOptions()
        options.log_severity_level = 4
        configure(module, options)
        sessions.append(module.InferenceSession(source, options))
    for fed in feeds:
        assert_same(*(session.run(None, fed) for session in sessions))
    for listing in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = ([(x.name, x.type, x.shape) for x in getattr(s, listing)()] for s in sessions)
        assert ours == theirs
    return sessions[0]


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_every_field_of_the_options_has_onnx_runtimes_default(name):
    ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
    for field in (x for x in dir(theirs) if not x.startswith("_") and not callable(getattr(theirs, x))):
        value = getattr(theirs, field)
        assert getattr(ours, field) == (value if isinstance(value, str) else int(value))


def test_a_session_has_the_private_attributes_that_wrappers_read(tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx")
    ours, theirs = (module.InferenceSession(path, disabled_optimizers=["x"]) for module in (ort, onnxruntime))
    for name in ("_model_path", "_model_bytes", "_providers", "_provider_options", "_enable_fallback"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours._sess.inputs_meta == ours._inputs_meta == ours.get_inputs()
    with pytest.warns(UserWarning, match="'recrods' is ignored. Did you mean 'records'"):
        ort.InferenceSession(path, recrods="r.jsonl")


GAIN = "g (float[n, 4] x, float[k] gain) => (float[n, 4] y) { y = Mul(x, gain) }"


def test_an_initialiser_is_compiled_in_until_it_is_fed():
    feeds = [{"x": X}, {"x": X, "gain": randn(4)}, {"x": X, "gain": randn(1)}, {"x": X}]
    session = like_onnx_runtime(parsed(GAIN, gain=[2.0]).SerializeToString(), *feeds)
    assert [x.name for x in session._sess.compiled.engine.inputs] == ["x"]
    assert len(session._sess.compiled._others) == 1
    assert_same(pickle.loads(pickle.dumps(session)).run(None, feeds[1]), [X * randn(4)])
    with pytest.raises(ValueError, match=r"^missing input 'x'"):
        session.run(None, {"gain": randn(4)})


def test_a_file_that_is_gone_is_still_compiled_again_but_one_that_was_overwritten_is_not(tmp_path):
    paths = tmp_path / "gone.onnx", tmp_path / "overwritten.onnx"
    for path in paths:
        onnx.save(parsed(GAIN, gain=[2.0]), path)
    gone, overwritten = map(ort.InferenceSession, paths)
    paths[0].unlink()
    onnx.save(parsed(GAIN.replace("Mul", "Add"), gain=[2.0, 3.0]), paths[1])
    assert_same(gone.run(None, {"x": X, "gain": randn(4)}), [X * randn(4)])
    with pytest.raises(tw.ModelError, match="has changed since the session was made"):
        overwritten.run(None, {"x": X, "gain": randn(4)})


def test_inputs_may_share_a_name_and_not_a_size():
    model = parsed("g (float[n, 4] a, float[n, 4] b) => (float[m, 4] y) { y = Concat<axis = 0>(a, b) }")
    feeds = [{"a": randn(m, 4), "b": randn(n, 4)} for m, n in ((2, 2), (2, 3), (5, 1), (3, 3))]
    assert len(like_onnx_runtime(model.SerializeToString(), *feeds)._sess.compiled._others) == 1


def test_one_element_stands_for_a_scalar_and_keeps_its_axes_where_they_show():
    for shape in ((4,), ()):
        dims = "[4]" if shape else ""
        model = parsed(f"g (float{dims} x, float gain) => (float{dims} y) {{ y = Mul(x, gain) }}")
        feeds = [{"x": randn(*shape), "gain": np.full([1] * rank, 3, "f")} for rank in range(3)]
        like_onnx_runtime(model.SerializeToString(), *feeds)


def test_sequences_and_optionals_have_onnx_runtimes_types():
    model = parsed(
        """g (seq(float[?]) s, optional(float[2]) o) => (seq(float[?]) t, bool has) {
          t = SequenceErase(s) has = OptionalHasElement(o)
        }"""
    )
    like_onnx_runtime(
        model.SerializeToString(), {"s": [randn(2), randn(3)]}, {"s": [randn(1)], "o": randn(2)}
    )


def test_free_dimensions_are_fixed_by_name_or_by_denotation():
    model = layer()
    session = like_onnx_runtime(
        model.SerializeToString(),
        {"x": X},
        configure=lambda _, o: o.add_free_dimension_override_by_name("batch", 3),
    )
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": randn(2, 4)})
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 3)
    assert ort.InferenceSession(model, options).get_inputs()[0].shape == [3, 4]


def test_weights_come_from_wherever_the_options_say(tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    other = -W
    values = {module: module.OrtValue.ortvalue_from_numpy(other) for module in (ort, onnxruntime)}
    folder, data = "session.model_external_initializers_file_folder_path", other.tobytes()
    for source, configure, weights in (
        (path, lambda m, o: None, W),  # which is cached, and must not serve the others
        (path.read_bytes(), lambda m, o: o.add_session_config_entry(folder, str(tmp_path)), W),
        (path, lambda m, o: o.add_initializer("w", values[m]), other),
        (path.read_bytes(), lambda m, o: o.add_external_initializers(["w"], [values[m]]), other),
        (
            path,
            lambda m, o: o.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)]),
            other,
        ),
    ):
        configure(ort, options := ort.SessionOptions())
        assert_same(ort.InferenceSession(source, options).run(None, {"x": X}), [X @ weights])
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(tw.InputError, match=r"is float32\[4, 300\], so float32\[3, 4\] cannot replace it"):
        ort.InferenceSession(path, options)


@pytest.mark.parametrize("data_file", ["", "weights.bin"])
def test_the_optimised_model_opens_anywhere_without_the_original(tmp_path, data_file):
    (source := tmp_path / "source").mkdir()
    onnx.save(layer(), source / "m.onnx", save_as_external_data=True, location="w.bin")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_file)
    ort.InferenceSession(source / "m.onnx", options)
    (source / "w.bin").unlink()
    like_onnx_runtime(tmp_path / "saved.onnx", {"x": X})
    assert (tmp_path / "weights.bin").exists() == bool(data_file)


def test_the_optimised_model_never_replaces_its_source(tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    before, options = {x: x.read_bytes() for x in tmp_path.iterdir()}, ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(path, options)
    options.optimized_model_filepath = str(tmp_path / "w.bin")
    with pytest.raises(tw.InputError, match="Name another file"):
        ort.InferenceSession(path, options)
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    with pytest.raises(tw.UnsupportedError, match=r"only ONNX Runtime writes its \.ort format"):
        ort.InferenceSession(path, options)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
    options.optimized_model_filepath = str(tmp_path / "m.tw")
    ort.InferenceSession(path, options)
    assert_same(ort.InferenceSession(tmp_path / "m.tw").run(None, {"x": X}), [X @ W])


@pytest.mark.parametrize("shapes", [None, {"x": (3, 4)}])
def test_bound_buffers_are_read_and_written_with_no_copy(monkeypatch, shapes):
    session, x, y = ort.InferenceSession(layer(), input_shapes=shapes), X.copy(), np.zeros((3, 300), "f")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    with monkeypatch.context() as patch:
        patch.delattr(cpu.Workspace, "collect")
        patch.delattr(cpu.Output, "fresh")
        for factor in (1, -2):
            x *= factor
            session.run_with_iobinding(binding)
            assert_same(y, x @ W)
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data
    kept = y.copy()
    assert_same(session.run(None, {"x": X}), [X @ W])
    assert_same(y, kept)


@pytest.mark.parametrize("rows", [2, 4])
def test_a_buffer_of_the_wrong_shape_is_named_and_nothing_past_it_is_written(rows):
    session, memory = ort.InferenceSession(layer()), np.zeros((5, 300), "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(memory[:rows]))
    with pytest.raises(
        RuntimeError, match=rf"is float32\[3, 300\], but its buffer is float32\[{rows}, 300\]"
    ):
        session.run_with_iobinding(binding)
    assert not memory[rows:].any()


def test_one_buffer_may_be_an_input_and_an_output():
    session = ort.InferenceSession(parsed("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"))
    value, binding = ort.OrtValue.ortvalue_from_numpy(randn(40, 40)), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [randn(40, 40) @ randn(40, 40)])


def test_values_are_what_onnx_runtimes_are():
    def observed(module):
        x = X.copy()
        value = module.OrtValue.ortvalue_from_numpy(x)
        value.update_inplace(2 * X)
        session = module.InferenceSession(layer().SerializeToString())
        (y,) = session.run_with_ort_values(["y"], {"x": value})
        assert_same([y.numpy(), session.run(None, {"x": value})[0]], [x @ W] * 2)
        empty = module.OrtValue.ortvalue_from_shape_and_type([2, 0], onnx.TensorProto.INT64)
        facts = ("shape", "data_type", "element_type", "device_name", "is_tensor", "tensor_size_in_bytes")
        return value.data_ptr() == x.ctypes.data, [getattr(v, name)() for v in (y, empty) for name in facts]

    assert observed(ort) == observed(onnxruntime)


def test_an_asynchronous_run_calls_back_with_its_outputs_or_its_error():
    session, results = ort.InferenceSession(layer()), queue.Queue()
    session.run_async(None, {"x": X}, lambda *told: results.put(told), "mine")
    outputs, *rest = results.get(timeout=60)
    assert_same(outputs, [X @ W])
    assert rest == ["mine", ""]
    session.run_async(["y"], {"x": W}, lambda *told: results.put(told), None)
    assert "has shape [4, 300]" in results.get(timeout=60)[2]


def test_a_run_that_is_told_to_terminate_fails():
    session, options = ort.InferenceSession(layer()), ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_same(session.run(None, {"x": X}, options), [X @ W])


def test_a_profile_has_each_run_and_each_kernel(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session = ort.InferenceSession(layer(), options)
    for _ in range(2):
        session.run(None, {"x": X})
    with open(session.end_profiling()) as file:
        events = json.load(file)
    assert [x["name"] for x in events] == ["session_initialization", *["model_run", "y_kernel_time"] * 2]
    assert events[-1]["args"]["op_name"] == "matmul"
    assert session.end_profiling() == ""
    ort.InferenceSession(layer(), options)
    gc.collect()
    assert len(list(tmp_path.glob("p_*.json"))) == 2


def test_errors_are_onnx_runtimes_and_ours_at_once(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    source = layer().SerializeToString()
    for own, act in (
        (tw.ModelError, lambda m: m.InferenceSession(str(tmp_path / "missing.onnx"))),
        (tw.ModelError, lambda m: m.InferenceSession(str(tmp_path / "text.onnx"))),
        (tw.InputError, lambda m: m.InferenceSession(source).run(None, {})),
        (tw.InputError, lambda m: m.InferenceSession(source).run(None, {"x": X, "z": X})),
        (tw.InputError, lambda m: m.InferenceSession(source).run(["z"], {"x": X})),
        (tw.InputError, lambda m: m.InferenceSession(source).run(None, {"x": X.astype("d")})),
        (tw.InputError, lambda m: m.InferenceSession(source).run(None, {"x": W})),
        (tw.InputError, lambda m: m.InferenceSession(source).io_binding().bind_cpu_input("z", X)),
    ):
        with pytest.raises(own) as ours:
            act(ort)
        with pytest.raises(Exception) as theirs:
            act(onnxruntime)
        for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
            assert isinstance(error, theirs.type) and isinstance(error, own)
            assert isinstance(error, getattr(errors, theirs.type.__name__, theirs.type))


def test_a_scalar_that_is_fed_with_axes_is_read_with_them():
    model = parsed(
        "g (float[3, 4] x, int64 i) => (float[] y) { row = Gather(x, i) y = Softmax<axis = 0>(row) }"
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    ours, theirs = (module.InferenceSession(model.SerializeToString()) for module in (ort, onnxruntime))
    for i in (np.array(1), np.array([1]), np.array([2, 0]), [1.0]):
        assert_same(*(session.run(None, {"x": X, "i": i}) for session in (ours, theirs)))


def test_an_output_that_the_session_allocated_is_filled_again_while_its_shape_lasts():
    session = ort.InferenceSession(layer())
    binding = session.io_binding()
    binding.bind_output("y")
    held = []
    for x in (X, -X, X[:2]):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        held += binding.get_outputs()
    assert_same([value.numpy() for value in held], [-X @ W, -X @ W, X[:2] @ W])


def test_a_subclass_may_have_its_own_run_and_its_own_private_names():
    class Wrapper(ort.InferenceSession):
        _run = _start = _compile = None

        def run(self, x):
            return super().run(None, {"x": x})[0]

    session = Wrapper(layer())
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["batch", 4]
    value = ort.OrtValue.from_dlpack(X.copy().__dlpack__())
    assert_same([session.run(X), session.run_with_ort_values(None, {"x": value})[0].numpy()], [X @ W] * 2)


def test_options_that_cannot_take_effect_are_not_dropped_in_silence(tmp_path):
    tw.compile(layer()).save(tmp_path / "m.tw")
    (options := ort.SessionOptions()).add_initializer("w", -W)
    with pytest.raises(tw.InputError, match="leave out the options that replace its weights"):
        ort.InferenceSession(tmp_path / "m.tw", options)
    with pytest.warns(UserWarning, match="ONNX Runtime's own"):
        ort.InferenceSession(layer(), onnxruntime.SessionOptions())
