"""The other runtimes, each loaded as fast as it goes, and with its telemetry off."""

import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray

from tilewright.errors import UnsupportedError

Feeds: TypeAlias = Mapping[str, NDArray[Any]]
Path: TypeAlias = str | os.PathLike[str]
Run: TypeAlias = Callable[[], list[NDArray[Any]]]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it falls back to a silent stub


def session_options(threads: int, optimised: bool = True) -> Any:
    """ONNX Runtime's options, with all graph optimisations or none."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    return options


def session(model: Path, options: Any) -> Any:
    import onnxruntime as ort

    return ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def onnxruntime(model: Path, feeds: Feeds, threads: int, static: bool = True, optimised: bool = True) -> Run:
    """With static, symbolic dimensions are fixed to those of the feeds."""
    options = session_options(threads, optimised)
    runner = session(model, options)
    symbols = {
        d: n for i in runner.get_inputs() for d, n in zip(i.shape, feeds[i.name].shape) if isinstance(d, str)
    }
    if static and symbols:
        for symbol, size in symbols.items():
            options.add_free_dimension_override_by_name(symbol, size)
        del runner
        runner = session(model, options)
    sequences = {i.name: list(feeds[i.name]) for i in runner.get_inputs() if "seq(" in i.type}
    fed = {**feeds, **sequences}
    return lambda: runner.run(None, fed)


def onnxruntime_in_int8(model: Path, feeds: Feeds, threads: int, static: bool = True) -> Run:
    """After its dynamic quantisation of the matmuls, which like ours needs no calibration."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder, _without_warnings():
        original, quantised = (os.path.join(folder, name) for name in ("float.onnx", "int8.onnx"))
        onnx.save(proto := onnx.load(model), original, save_as_external_data=True)  # it writes beside that
        if not {"MatMul", "Gemm"}.intersection(node.op_type for node in proto.graph.node):
            raise UnsupportedError("it has no matmul to quantise")
        quantize_dynamic(original, quantised, ["MatMul"], per_channel=True, use_external_data_format=True)
        return onnxruntime(quantised, feeds, threads, static)


@contextmanager
def _without_warnings() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def openvino(model: Path, feeds: Feeds, threads: int, static: bool = True, precision: str = "f32") -> Run:
    """Left to itself, it would pick bf16 where it can. Each call overwrites the outputs."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(str(model))
    if static and graph.is_dynamic():
        graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(graph, "CPU", {**hints, "INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple())


PEERS: dict[str, Callable[..., Run]] = {"onnxruntime": onnxruntime, "openvino": openvino}
TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def installed() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]


def reduced_modes(name: str) -> dict[str, Callable[..., Run]]:
    """A peer's own cheaper arithmetics that need no samples, and that this CPU has."""
    if name == "onnxruntime":
        return {"int8": onnxruntime_in_int8}
    import openvino as ov

    usual = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    titles = {"bf16": "bfloat16", "f16": "float16"}
    return {titles[usual]: partial(openvino, precision=usual)} if usual in titles else {}
