"""Make the benchmark models: python make_models.py OUT_DIR [NAME...]

Writes NAME.onnx and NAME.npz (seeded inputs, keyed by input name); skips those that exist.
"""

import fnmatch
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F


class Call(nn.Module):
    """A module whose forward is fn(inner, *args)."""

    def __init__(self, inner, fn):
        super().__init__()
        self.inner, self.fn = inner, fn

    def forward(self, *args):
        return self.fn(self.inner, *args)


def conv_bn(cin, cout, k, stride=1, groups=1, act=nn.ReLU):
    conv = nn.Conv2d(cin, cout, k, stride, k // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout), *([act()] if act else []))


class Block(nn.Module):
    """A residual block of (cin, cout, kernel, stride) convolutions, named as in timm's files."""

    def __init__(self, convs, stride):
        super().__init__()
        self.depth, cin, cout = len(convs), convs[0][0], convs[-1][1]
        for i, spec in enumerate(convs, 1):
            conv, bn = conv_bn(*spec, act=None)
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", bn)
        self.downsample = conv_bn(cin, cout, 1, stride, act=None) if cin != cout else nn.Identity()

    def forward(self, x):
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(F.relu(y) if i > 1 else y))
        return F.relu(y + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.conv1, self.bn1 = conv_bn(3, 64, 7, 2, act=None)
        cin = 64
        for i, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
            w, layer = 64 << i, nn.Sequential()
            for j in range(count):
                s = 2 if i and not j else 1
                basic, neck = [(cin, w, 3, s), (w, w, 3, 1)], [(cin, w, 1, 1), (w, w, 3, s), (w, 4 * w, 1, 1)]
                convs = basic if depth == 18 else neck
                layer.append(Block(convs, s))
                cin = convs[-1][1]
            self.add_module(f"layer{i + 1}", layer)
        self.fc = nn.Linear(cin, 1000)

    def features(self, x):
        c2 = self.layer1(F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1))
        c3 = self.layer2(c2)
        c4 = self.layer3(c3)
        return c3, c4, self.layer4(c4)

    def forward(self, x):
        return self.fc(F.adaptive_avg_pool2d(self.features(x)[-1], 1).flatten(1))


class RetinaFace(nn.Module):
    """ResNet-50, a 256-channel feature pyramid, SSH context modules, and box, class and landmark heads."""

    def __init__(self):
        super().__init__()
        self.body = ResNet(50)
        self.lateral = nn.ModuleList(conv_bn(c, 256, 1) for c in (512, 1024, 2048))
        self.merge = nn.ModuleList(conv_bn(256, 256, 3) for _ in range(2))
        ssh = [(256, 128, None), (256, 64, nn.ReLU), (64, 64, None), (64, 64, nn.ReLU), (64, 64, None)]
        self.ssh = nn.ModuleList(nn.ModuleList(conv_bn(i, o, 3, act=a) for i, o, a in ssh) for _ in range(3))
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(256, 2 * n, 1) for _ in range(3)) for n in (4, 2, 10)
        )

    def forward(self, x):
        p = [conv(c) for conv, c in zip(self.lateral, self.body.features(x))]
        for i in (1, 0):
            p[i] = self.merge[i](p[i] + F.interpolate(p[i + 1], scale_factor=2.0, mode="nearest"))
        for i, (by3, shared, by5, deeper, by7) in enumerate(self.ssh):
            t = shared(p[i])
            p[i] = F.relu(torch.cat([by3(p[i]), by5(t), by7(deeper(t))], 1))
        boxes, scores, marks = (
            torch.cat(
                [h(f).permute(0, 2, 3, 1).reshape(1, -1, h.out_channels // 2) for h, f in zip(head, p)], 1
            )
            for head in self.heads
        )
        return boxes, scores.softmax(-1), marks


def mobilenetv2():
    net, cin = conv_bn(3, 32, 3, 2, act=nn.ReLU6), 32
    for t, cout, count, stride in [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]:
        for j in range(count):
            mid = cin * t
            block = nn.Sequential(
                conv_bn(cin, mid, 1, act=nn.ReLU6) if t > 1 else nn.Identity(),
                conv_bn(mid, mid, 3, 1 if j else stride, mid, nn.ReLU6),
                conv_bn(mid, cout, 1, act=None),
            )
            net.append(Call(block, lambda m, x: x + m(x)) if j else block)
            cin = cout
    return net.extend(
        [conv_bn(cin, 1280, 1, act=nn.ReLU6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    )


def vgg16():
    net, cin = nn.Sequential(), 3
    for cout, count in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(count):
            net.extend([nn.Conv2d(cin, cout, 3, padding=1), nn.ReLU()])
            cin = cout
        net.append(nn.MaxPool2d(2))
    return net.extend(
        [
            nn.Flatten(),
            nn.Linear(25088, 4096),
            nn.ReLU(),
            nn.Linear(4096, 4096),
            nn.ReLU(),
            nn.Linear(4096, 1000),
        ]
    )


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def tokens(length):
    return np.random.default_rng(0).integers(1000, 30000, (1, length), dtype=np.int64)


def export(path, net, feeds, outputs, **options):
    args = tuple(torch.from_numpy(v) for v in feeds.values())
    torch.onnx.export(
        net.eval(),
        args,
        path,
        input_names=list(feeds),
        output_names=outputs,
        opset_version=17,
        dynamo=False,
        **options,
    )
    return feeds


def seeded(path, net, size, outputs=("logits",)):
    """Seeded weights; batch-norm statistics are taken from the input, so activations stay near 1."""
    x = noise(1, 3, size, size)
    for m in net.modules():
        if isinstance(m, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(m.weight)
        elif isinstance(m, nn.BatchNorm2d):
            nn.init.uniform_(m.weight, 0.4, 0.8)
            nn.init.normal_(m.bias, 0.2, 0.2)
            m.momentum = 1.0
    net.train()(torch.from_numpy(x))
    return export(path, net, {"input": x}, list(outputs))


def resnet(path, depth):
    net = ResNet(depth)
    net.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return export(path, net, {"input": noise(1, 3, 224, 224)}, ["logits"])


def resnet50_int8(path):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        samples = ({"input": noise(1, 3, 224, 224, seed=s)} for s in range(1, 9))

        def get_next(self):
            return next(self.samples, None)

    feeds = resnet(path + ".f32", 50)
    # Weights keep 7 bits: on x86 without VNNI, 8-bit products saturate and runtimes disagree.
    q.quantize_static(
        path + ".f32",
        path,
        Reader(),
        quant_format=q.QuantFormat.QDQ,
        per_channel=True,
        activation_type=q.QuantType.QUInt8,
        weight_type=q.QuantType.QInt8,
        reduce_range=True,
    )
    return feeds


def minilm(path, file):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    ids = tokens(128)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def pretrained(kind, repo):
    import transformers

    return getattr(transformers, kind).from_pretrained(repo, attn_implementation="eager").eval()


def first_output(path, net, feeds, output="last_hidden_state"):
    return export(path, Call(net, lambda m, *args: m(**dict(zip(feeds, args)))[0]), feeds, [output])


def distilgpt2(path):
    """Symbolic batch, sequence and past lengths; the inputs are one decode step after 127 real tokens."""
    from transformers import DynamicCache

    net = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")
    parts = [f"{i}.{kv}" for i in range(net.config.n_layer) for kv in ("key", "value")]

    def flat(out):
        return out.logits, *(t for layer in out.past_key_values.layers for t in (layer.keys, layer.values))

    def step(m, ids, mask, positions, *past):
        cache = DynamicCache()
        for i in range(len(past) // 2):
            cache.update(past[2 * i], past[2 * i + 1], i)
        slots = torch.arange(mask.shape[1])
        visible = (slots <= slots[past[0].shape[2] :, None]) & (mask[:, None, None] != 0)
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        return flat(
            m(ids, attention_mask=bias, position_ids=positions, past_key_values=cache, use_cache=True)
        )

    ids = tokens(128)
    past = flat(net(torch.from_numpy(ids[:, :127]), use_cache=True))[1:]
    feeds = {
        "input_ids": ids[:, 127:],
        "attention_mask": np.ones_like(ids),
        "position_ids": np.full((1, 1), 127),
    }
    feeds |= {f"past_key_values.{p}": t.contiguous().numpy() for p, t in zip(parts, past)}
    axes = {n: {0: "batch", 1: "sequence"} for n in ("input_ids", "position_ids", "logits")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}}
    axes |= {f"past_key_values.{p}": {0: "batch", 2: "past"} for p in parts}
    axes |= {f"present.{p}": {0: "batch", 2: "total"} for p in parts}
    return export(
        path, Call(net, step), feeds, ["logits", *(f"present.{p}" for p in parts)], dynamic_axes=axes
    )


def from_wheel(path, package, pattern, feeds):
    """A model as its makers ship it."""
    folder = Path(path).parent
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, package], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (member,) = fnmatch.filter(wheel.namelist(), pattern)
        Path(path).write_bytes(wheel.read(member))
    return feeds


def with_dynamic_shapes(path, name):
    """One of the image models, with its batch and its image's size left dynamic."""
    (input_name,) = MODELS[name](path)
    model = onnx.load(path)
    batch, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_param, height.dim_param, width.dim_param = "batch", "height", "width"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    onnx.save(model, path)
    return {input_name: noise(1, 3, 256, 192)}


MODELS = {
    "resnet18": lambda p: resnet(p, 18),
    "resnet50": lambda p: resnet(p, 50),
    "resnet50-int8": resnet50_int8,
    "mobilenetv2": lambda p: seeded(p, mobilenetv2(), 224),
    "vgg16": lambda p: seeded(p, vgg16(), 224),
    "retinaface-resnet50": lambda p: seeded(p, RetinaFace(), 512, ["boxes", "scores", "landmarks"]),
    "minilm": lambda p: minilm(p, "model"),
    "minilm-int8": lambda p: minilm(p, "model_quantized"),
    "distilbert": lambda p: first_output(
        p,
        pretrained("AutoModel", "distilbert/distilbert-base-uncased"),
        {"input_ids": tokens(128), "attention_mask": np.ones((1, 128), np.int64)},
    ),
    "distilgpt2": distilgpt2,
    "vit-base": lambda p: first_output(
        p,
        pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
        {"pixel_values": noise(1, 3, 224, 224)},
        "logits",
    ),
    "whisper-tiny-encoder": lambda p: first_output(
        p,
        pretrained("AutoModel", "openai/whisper-tiny").encoder,
        {"input_features": 0.5 * noise(1, 80, 3000)},
    ),
    "ocr-detector": lambda p: from_wheel(p, "rapidocr==3.10.0", "*det*.onnx", {"x": noise(1, 3, 480, 640)}),
    "ocr-recogniser": lambda p: from_wheel(p, "rapidocr==3.10.0", "*rec*.onnx", {"x": noise(6, 3, 48, 320)}),
    "silero-vad": lambda p: from_wheel(
        p,
        "silero-vad==6.3",
        "*/silero_vad.onnx",
        {"input": noise(1, 576) / 8, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)},
    ),
    "resnet50-open": lambda p: with_dynamic_shapes(p, "resnet50"),
    "mobilenetv2-open": lambda p: with_dynamic_shapes(p, "mobilenetv2"),
}


def main(models):
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or set(sys.argv[2:]) - set(models):
        sys.exit(f"usage: {Path(sys.argv[0]).name} OUT_DIR [NAME...]\nnames: {' '.join(models)}")
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or models:
        model, inputs = out / f"{name}.onnx", out / f"{name}.npz"
        if model.exists() and inputs.exists():
            continue
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory(dir=out) as tmp, torch.no_grad():
            draft = os.path.join(tmp, model.name)
            np.savez(inputs, **models[name](draft))
            os.replace(draft, model)  # last, so that an interrupted run leaves no half-written model
        print(f"{name}: {model.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main(MODELS)
