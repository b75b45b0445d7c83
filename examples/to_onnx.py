"""Two published models as ONNX, written out here so that the examples need no training framework.

For a model of your own, use your framework's exporter, such as torch.onnx.export, and skip this file.
"""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class Network:
    def __init__(self, repository):
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.model = helper.make_model(
            onnx.GraphProto(name="main"), opset_imports=[helper.make_opsetid("", 20)]
        )
        self.graph = self.model.graph

    def input(self, name, dtype, shape):
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, value, shape):
        self.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def __call__(self, operator, *inputs, **attributes):
        """Add a node. An input is a constant, or the name of a value or of a weight."""
        result = f"{operator}_{len(self.graph.node)}"
        names = [x if isinstance(x, str) else f"{result}.{n}" for n, x in enumerate(inputs)]
        for name, x in zip(names, inputs):
            if (array := self.weights.pop(x, None) if isinstance(x, str) else np.asarray(x)) is not None:
                self.graph.initializer.append(numpy_helper.from_array(array, name))
        self.graph.node.append(helper.make_node(operator, names, [result], **attributes))
        return result


def resnet50(repository):
    net = Network(repository)

    def conv(x, name, stride=1):
        weights = f"resnet.{name}.convolution.weight"
        x = net("Conv", x, weights, strides=[stride] * 2, pads=[net.weights[weights].shape[-1] // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return net("BatchNormalization", x, *(f"resnet.{name}.normalization.{part}" for part in parts))

    x = net("Relu", conv(net.input("image", FLOAT, [1, 3, 224, 224]), "embedder.embedder", 2))
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = net("Relu", conv(x, f"{name}.layer.0"))
            y = conv(net("Relu", conv(y, f"{name}.layer.1", stride)), f"{name}.layer.2")
            x = net("Relu", net("Add", y, x if block else conv(x, f"{name}.shortcut", stride)))
    x = net("Flatten", net("GlobalAveragePool", x))
    logits = net("Gemm", x, "classifier.1.weight", "classifier.1.bias", transB=1)
    net.output("probabilities", net("Softmax", logits), [1, 1000])
    return net.model


def gpt2(repository, layers=6, heads=12):
    """From the new tokens and each layer's cache, the next token's logits and the longer caches."""
    net = Network(repository)

    def linear(x, name):
        return net("Add", net("MatMul", x, f"transformer.{name}.weight"), f"transformer.{name}.bias")

    def norm(x, name):
        return net("LayerNormalization", x, f"transformer.{name}.weight", f"transformer.{name}.bias")

    def cached(name, new):
        whole = net("Concat", net.input(f"past.{name}", FLOAT, [heads, "past", 64]), new, axis=1)
        net.output(f"present.{name}", whole, [heads, "total", 64])
        return whole

    tokens = net.input("tokens", INT64, ["new"])
    past = net("Gather", net("Shape", "past.0.key"), 1)
    total = net("Add", past, net("Size", tokens))
    positions = net("Range", past, total, 1)
    visible = net("LessOrEqual", net("Range", 0, total, 1), net("Unsqueeze", positions, [1]))
    words = "transformer.wte.weight"
    x = net("Add", net("Gather", words, tokens), net("Gather", "transformer.wpe.weight", positions))
    for n in range(layers):
        packed = net("Reshape", linear(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn"), [0, 3, heads, 64])
        query, key, value = (
            net("Transpose", net("Gather", packed, i, axis=1), perm=[1, 0, 2]) for i in range(3)
        )
        scores = net("MatMul", query, net("Transpose", cached(f"{n}.key", key), perm=[0, 2, 1]))
        scores = net("Where", visible, net("Mul", scores, np.float32(1 / 8)), np.float32(-np.inf))
        y = net(
            "Transpose", net("MatMul", net("Softmax", scores), cached(f"{n}.value", value)), perm=[1, 0, 2]
        )
        x = net("Add", x, linear(net("Reshape", y, [0, heads * 64]), f"h.{n}.attn.c_proj"))
        y = net("Gelu", linear(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc"), approximate="tanh")
        x = net("Add", x, linear(y, f"h.{n}.mlp.c_proj"))
    last = norm(net("Gather", x, [-1]), "ln_f")
    net.output("logits", net("Gemm", last, words, transB=1), [1, "vocabulary"])
    return net.model
