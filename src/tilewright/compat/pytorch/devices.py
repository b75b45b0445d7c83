"""Where one of PyTorch's graphs runs, and how tensors cross to it and back."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from tilewright.errors import UnsupportedError
from tilewright.frontend.pytorch.aten import Number, Ref, TensorType
from tilewright.frontend.pytorch.capture import as_array, as_tensor
from tilewright.runtime import Engine, default_threads
from tilewright.runtime.model import LocalEngine


class Placement:
    """A graph with any tensor on a GPU runs there as a whole, in order on the current stream."""

    def __init__(self, module: Any) -> None:
        ends = [*module.graph.find_nodes(op="placeholder"), *(outputs := module.graph.output_node().args[0])]
        self._devices = list(map(_device_of, outputs))
        self.gpu: Any
        self.gpu, *others = {x for x in map(_device_of, ends) if x and x.type != "cpu"} or [None]
        if others:
            raise UnsupportedError(f"tensors are on {self.gpu} and {others[0]}. Compile each part alone.")
        if self.gpu and self.gpu.type != "cuda":
            raise UnsupportedError(f"a result is on {self.gpu}. Move it there outside the compiled code.")

    def options(self) -> dict[str, Any]:
        if self.gpu is None:
            return {"threads": min(default_threads(), torch.get_num_threads())}
        return {"target": f"{'rocm' if torch.version.hip else 'cuda'} -device-index={self.gpu.index}"}

    def run(self, engine: Engine, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.gpu is None:
            return engine.run(feeds)
        with torch.cuda.device(self.gpu):  # PyTorch lends only the current device's tensors
            return cast(LocalEngine, engine).run_on(torch.cuda.current_stream(self.gpu), feeds)

    def returned(self, result: Any, position: int, output: Any) -> Any:
        """A tensor has the strides that it would have in eager mode."""
        if isinstance(output, Number):
            return np.asarray(result).item()
        if not isinstance(output, Ref):
            return output
        if self._devices[position].type == "cuda":  # `record_stream` protects only PyTorch's own memory
            tensor = torch.from_dlpack(result).clone()
        else:
            tensor = as_tensor(np.asarray(result))
        order = (output.type and output.type.order) or ()
        return _permuted(tensor, sorted(range(len(order)), key=order.__getitem__))


def as_feed(argument: Any, kind: TensorType | Number | None) -> Any:
    """With its axes in the order that they are stored in."""
    if not isinstance(kind, TensorType):
        return np.array(argument)
    tensor = _permuted(argument, kind.order or ())
    return tensor.detach().resolve_neg().contiguous() if tensor.is_cuda else as_array(tensor)


def _permuted(tensor: Any, order: Sequence[int]) -> Any:
    return tensor if list(order) == sorted(order) else tensor.permute(order)


def _device_of(node: Any) -> Any:
    return getattr(node.meta.get("val"), "device", None) if isinstance(node, torch.fx.Node) else None
