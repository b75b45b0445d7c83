"""Builds small ONNX models, runs them through Tilewright, and compares the answers."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from tilewright.driver import compile_program
from tilewright.frontend.onnx import import_model, read_model
from tilewright.options import Options
from tilewright.runtime import Executable, Model, Program, engine_of
from tilewright.target import parse_target


class Builder:
    """A model under construction, with the data to feed it."""

    def __init__(self, opset=21):
        self.opset, self.graph, self.feeds = opset, onnx.GraphProto(name="test"), {}

    def input(self, array, name=None, dims=None):
        array, name = np.asarray(array), name or f"x{len(self.feeds)}"
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, code, dims or array.shape))
        self.feeds[name] = array
        return name

    def constant(self, value, name=None):
        name = name or f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, op_type, *inputs, outputs=1, name=None, **attrs):
        """Text names a tensor, and any other input becomes a constant. Returns the result's name(s)."""
        name = name or f"n{len(self.graph.node)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"{name}:{i}" for i in range(outputs)]
        self.graph.node.append(helper.make_node(op_type, names, results, name, **attrs))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=10)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model


def one_node(op_type, *inputs, opset=21, outputs=1, **attrs):
    """(model, feeds). Arrays are fed at run time; lists, numbers and NumPy scalars are constants."""
    builder = Builder(opset)
    names = [builder.input(x) if isinstance(x, np.ndarray) else x for x in inputs]
    results = builder.node(op_type, *names, outputs=outputs, **attrs)
    return builder.model(*([results] if outputs == 1 else results)), builder.feeds


def poisoned(model, shapes=None, **options):
    """The model as one program. On a CPU, each run starts with its memory poisoned."""
    device = parse_target(options.get("target", "cpu"), options.get("threads", 2))
    records, winograd = options.get("records"), options.get("winograd", True)
    program = compile_program(model, device, Options(records=records, input_shapes=shapes, winograd=winograd))
    compiled = Model(program.engine())
    if isinstance(program, Program):
        engine_of(compiled).executable = Executable(program, device.threads, poison=True)
    return compiled


def run_model(model, feeds, **options):
    """The compiled model's outputs, in order."""
    compiled = poisoned(model, {name: array.shape for name, array in feeds.items()}, **options)
    outputs = compiled.run(feeds)
    return [outputs[spec.name] for spec in compiled.outputs]


def interpret_model(model, feeds):
    graph = import_model(read_model(model), {name: array.shape for name, array in feeds.items()})
    results = graph.interpret(feeds)
    return [np.array(results[value]) for _, value in graph.outputs]


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def check_model(model, feeds, expected=None, rtol=1e-4, atol=1e-5):
    """Compare with the expected outputs, or else with ONNX Runtime's. Only floats may differ at all.

    The interpreter is checked too, since it is what folds constants.
    """
    expected = run_onnxruntime(model, feeds) if expected is None else expected
    results = [*interpret_model(model, feeds), *run_model(model, feeds)]
    for ours, theirs in zip(results, [*map(np.asarray, expected)] * 2, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check_node(op_type, *inputs, expected=None, rtol=1e-4, atol=1e-5, **attrs):
    check_model(*one_node(op_type, *inputs, **attrs), None if expected is None else [expected], rtol, atol)


def randn(*shape):
    """The same float32 numbers for the same shape."""
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


def parsed(text, opset=17, ir=8, **constants):
    """A model from ONNX's text format. Constants that are Python floats become float32."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["": {opset}, "com.microsoft": 1]>{text}'
    )
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def assert_same(ours, theirs, tolerance=1e-5):
    """Of arrays, lists of them and None. The tolerance is relative to an array's largest value."""
    if isinstance(theirs, list):
        assert isinstance(ours, list)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    elif theirs is None:
        assert ours is None
    else:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        largest = np.abs(theirs).max(initial=0) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def check_runs(model, *feeds, tolerance=1e-5, **options):
    """One program, with its sizes left open, gives ONNX Runtime's answer to each of the feeds."""
    compiled = poisoned(model, **options)
    for fed in feeds:
        outputs = compiled.run(fed)
        assert_same([outputs[x.name] for x in model.graph.output], run_onnxruntime(model, fed), tolerance)
    return compiled
