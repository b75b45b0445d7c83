"""`tvm.relay.testing`: the image classifiers that tutorials tune, with random weights and no batch norms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from tilewright import UnsupportedError
from tilewright.compat.tvm.gaps import MODELS, lacking, module_of
from tilewright.compat.tvm.relay.frontend import Imported, from_onnx

_RESNETS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class _Layers:
    """An ONNX graph under construction."""

    def __init__(self, dtype: str) -> None:
        self.graph, self.dtype, self.rng = GraphProto(name="workload"), dtype, np.random.default_rng(0)
        self.channels: dict[str, int] = {}

    def node(self, op: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def weighted(self, op: str, x: str, shape: Sequence[int], **attributes: Any) -> str:
        """The weights are small enough that values stay within float16's range."""
        names = [f"layer{len(self.graph.node)}_{role}" for role in ("weight", "bias")]
        for name, size in zip(names, (shape, shape[:1])):
            values = self.rng.standard_normal(size, np.float32) / math.sqrt(math.prod(shape[1:]))
            self.graph.initializer.append(numpy_helper.from_array(values.astype(self.dtype), name))
        return self.node(op, x, *names, channels=shape[0], **attributes)

    def conv(self, x: str, channels: int, size: int, stride: int = 1, group: int = 1) -> str:
        shape = (channels, self.channels[x] // group, size, size)
        return self.weighted("Conv", x, shape, strides=[stride] * 2, pads=[size // 2] * 4, group=group)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)


def _resnet(net: _Layers, x: str, num_layers: int = 18) -> str:
    if num_layers not in _RESNETS:
        raise UnsupportedError(f"no ResNet here has {num_layers} layers. Choose from: {list(_RESNETS)}.")
    x = net.node(
        "MaxPool", net.relu(net.conv(x, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    for level, blocks in enumerate(_RESNETS[num_layers]):
        for block in range(blocks):
            width, stride = 64 << level, 2 if level and not block else 1
            y = net.relu(net.conv(x, width, 3 if num_layers < 50 else 1, stride))
            y = net.conv(y, width, 3)
            if num_layers >= 50:
                y = net.conv(net.relu(y), 4 * width, 1)
            if net.channels[x] != net.channels[y]:
                x = net.conv(x, net.channels[y], 1, stride)
            x = net.relu(net.node("Add", x, y))
    return x


def _mobilenet(net: _Layers, x: str) -> str:
    x = net.relu(net.conv(x, 32, 3, 2))
    for width in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        before = net.channels[x]
        x = net.relu(net.conv(x, before, 3, 2 if 32 < before < width else 1, group=before))
        x = net.relu(net.conv(x, width, 1))
    return x


def _workload(
    features: Callable[..., str],
    batch_size: int = 1,
    num_classes: int = 1000,
    *,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    layout: str = "NCHW",
    **options: Any,
) -> Imported:
    net, element = _Layers(dtype), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    net.graph.input.append(helper.make_tensor_value_info("data", element, (batch_size, *image_shape)))
    net.channels["data"] = image_shape[layout.index("C") - 1]
    x = net.node("Transpose", "data", perm=[layout.index(axis) for axis in "NCHW"])
    x = net.node("Flatten", net.node("GlobalAveragePool", features(net, x, **options)))
    x = net.node("Softmax", net.weighted("Gemm", x, (num_classes, net.channels[x]), transB=1))
    net.graph.output.append(ValueInfoProto(name=x))
    model = helper.make_model(net.graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return from_onnx(model, freeze_params=False)


resnet = module_of("relay.testing.resnet", MODELS, get_workload=partial(_workload, _resnet))
mobilenet = module_of("relay.testing.mobilenet", MODELS, get_workload=partial(_workload, _mobilenet))
__getattr__ = lacking(__name__, MODELS)
