"""`optimized_model_filepath`. What we optimise is native code, so an ONNX file gets the model as it came."""

import os
from collections.abc import Mapping
from pathlib import Path

from tilewright.compat.onnxruntime.options import SessionOptions
from tilewright.errors import UnsupportedError
from tilewright.frontend.onnx import tensors
from tilewright.frontend.onnx.reading import OnnxModel
from tilewright.frontend.onnx.traversal import graphs_in
from tilewright.runtime import Model, write_atomically
from tilewright.runtime.feeds import Dims
from tilewright.runtime.files import SourceFile, check_not_a_source

_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_LEAST_EXTERNAL = "session.optimized_model_external_initializers_min_size_in_bytes"
_MOST_INSIDE = 2**31 - 2**27  # bytes of weights, since protobuf writes no message of 2 GB


def save_optimised(
    compiled: Model, source: OnnxModel, fixed: Mapping[str, Dims], options: SessionOptions
) -> None:
    path, entries = Path(os.fsdecode(options.optimized_model_filepath)), options._entries
    if path.suffix == ".tw":
        compiled.save(path)
        return
    if entries.get("session.save_model_format", "ORT" if path.suffix == ".ort" else "ONNX") == "ORT":
        raise UnsupportedError(
            f"only ONNX Runtime writes its .ort format. Name an .onnx or .tw file, not {str(path)!r}."
        )
    if source.is_on_disk and SourceFile.at(path) == source.files[0]:
        return  # it is there already
    model = source.in_memory().proto
    for entry in (entry for entry in model.graph.input if entry.name in fixed):
        for dim, n in zip(entry.type.tensor_type.shape.dim, fixed[entry.name]):
            if isinstance(n, int):
                dim.dim_value = n
    weights = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
    location = entries.get(_DATA_FILE) or (
        f"{path.name}.data" if sum(map(tensors.stored_bytes, weights)) > _MOST_INSIDE else ""
    )
    for target in (path, *([path.parent / location] if location else [])):
        check_not_a_source(target, source.files, "Name another file for the optimised model.")
    if location:
        least, pieces, offset = int(entries.get(_LEAST_EXTERNAL, 1024)), [], 0
        for tensor in weights:
            if tensor.HasField("raw_data") and len(data := tensor.raw_data) >= least:
                tensor.ClearField("raw_data")
                tensors.refer(tensor, location, offset, len(data))
                pieces.append(data)
                offset += len(data)
        write_atomically(path.parent / location, pieces)
    write_atomically(path, [model.SerializeToString()])
