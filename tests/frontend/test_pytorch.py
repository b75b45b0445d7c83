"""Modules, exported programs and `.pt2` files as models, and ATen's operators against eager mode."""

import json
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.cli import main
from tilewright.frontend import open_model
from tilewright.frontend.pytorch.capture import as_array, as_tensor

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_runs_as(model, module, x, **tolerances):
    got = [as_tensor(y) for y in model.run({model.inputs[0].name: as_array(x)}).values()]
    assert_close(got, tree_leaves(module(x)), equal_nan=True, **{"rtol": 1e-4, "atol": 1e-5, **tolerances})


def written(x):
    y, rows = x.clone(), torch.tensor([1, 0, 1])
    y[:, 1::2] = 3
    y[..., 2] += x[..., 0]
    y[y < -1] = 0.5
    y[:, rows[:2], :, rows[:2]] = x[0, 0, :, 0]
    return y, x.index_put((rows,), x[:1], accumulate=True)


def attended(x):
    mask = x[..., :1] * x[..., 0].unsqueeze(-2) > 0.1  # with rows that are all masked
    keys = x[:, :2]
    return [
        F.scaled_dot_product_attention(x, x, x, mask),
        F.scaled_dot_product_attention(x, keys, keys, is_causal=True, enable_gqa=True),
        (x @ x.transpose(-1, -2)).softmax(-1) @ x,
        torch.einsum("bhij,bhkj->bik", x, x),
    ]


WEIGHTS = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(0))
OPERATORS = {
    "promotion": lambda x: [
        (x > 0) + 1.5,
        (4 * x).long() / 2,
        (x > 0) * (x < 1),
        x.half() == 0.1,
        x.int() + x,
    ],
    "division": lambda x: [
        x // 0.3,
        (9 * x).long() // -2,
        x % -0.7,
        x.div(0.3, rounding_mode="trunc"),
        x.fmod(1),
    ],
    "functions": lambda x: [
        x.atan2(x.flip(0)),
        F.silu(x),
        F.gelu(x),
        x.abs().pow(-0.5),
        x.clamp(-x.abs().sqrt(), x.abs()),
        x.log2(),
    ],
    "views": lambda x: [
        x[:, -3:, ::2].flatten(1),
        x.permute(2, 0, 3, 1).split(2, 2),
        x.unfold(3, 3, 2),
        x.roll(1),
    ],
    "reading": lambda x: [x[:, [0, -1], :, [1, 2]], x.gather(1, x.argsort(1)), x[x > 0], x.triu(1)],
    "writing": written,
    "reductions": lambda x: [
        x.var((1, 3)),
        x.max(1),
        (x > 0).sum(),
        x.cumsum(-1),
        x.topk(2, 1),
        (x > -2).all(2),
    ],
    "norms": lambda x: [
        F.layer_norm(x, [6]),
        F.group_norm(x, 2),
        F.rms_norm(x, [6]),
        F.normalize(x),
        x.log_softmax(1),
    ],
    "windows": lambda x: [
        F.conv2d(x, WEIGHTS, stride=2, padding=1, groups=2),
        F.conv_transpose2d(x, WEIGHTS, stride=2, output_padding=1),
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.avg_pool2d(x, 2, 1, 1, count_include_pad=False),
    ],
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=(7, 4), mode="bilinear"),
        F.pad(x, (1, -2, 0, 2), value=3),
        F.pad(x, (2, 1, 0, 0), "reflect"),
    ],
    "decomposed": lambda x: [
        x.masked_scatter(x > 0, x.flip(1)),
        torch.searchsorted(x[0, 0, 0].sort().values, x, right=True),
        torch.cdist(x, x[:1], 1),
        x.kthvalue(2, 1),
        x.fmax(x.log()).hypot(x).copysign(-x),
        x.scatter_reduce(1, (x > 0).long(), x, "amax", include_self=False),
    ],
    "attention": attended,
    "branches": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x.shape[0], (x,)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_match_eager_mode_at_other_sizes_than_the_example(name):
    module = Function(OPERATORS[name])
    model = tw.compile(module, example_inputs=torch.randn(2, 4, 5, 6), input_shapes={"x": ("n", 4, "h", 6)})
    for shape in ((2, 4, 5, 6), (3, 4, 8, 6)):
        assert_runs_as(model, module, torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_keeps_its_type(dtype):
    module = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(dtype)
    x, step = (
        torch.randn(3, 8, dtype=dtype),
        max(8 * torch.finfo(dtype).eps, 1e-10),
    )  # an epsilon is a float32
    assert_runs_as(tw.compile(module, example_inputs=x), module, x, rtol=step, atol=step)


def test_a_layer_takes_its_activation_and_residual_although_aten_flattens_it():
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, activation="gelu").eval()
    model = tw.compile(block, example_inputs=(x := torch.randn(2, 9, 32)))
    assert_runs_as(model, block, x)
    kernels = [set(kernel.operators) for kernel in model._engine.program.kernels]
    assert any({"matmul", "gelu"} <= x for x in kernels) and any({"matmul", "softmax"} <= x for x in kernels)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, ids, scratch, scale=1):
        self.seen += self.table(ids).sum(0)
        scratch.mul_(scale)
        return {"logits": self.table(ids) + self.seen, "extras": (scratch + 1, None)}


def test_names_come_from_the_module_and_what_it_changes_goes_in_and_out():
    module, given = Named(), {"ids": torch.tensor([1, 8]), "scratch": torch.ones(3), "scale": 2}
    model = tw.compile(module, example_inputs=given)
    assert not module.seen.any() and given["scratch"].tolist() == [1, 1, 1]
    assert {x.name for x in model.inputs} == {"ids", "scratch", "seen"}
    got = model.run({"ids": given["ids"], "scratch": np.ones(3, np.float32), "seen": module.seen})
    expected = module(**given)
    wanted = {"logits": expected["logits"], "extras.0": expected["extras"][0], "seen": module.seen}
    assert_close({name: as_tensor(x) for name, x in got.items()}, {**wanted, "scratch": given["scratch"]})


def exported():
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5)).eval()
    batch = {0: torch.export.Dim("batch", max=8)}
    return module, torch.export.export(module, (torch.randn(2, 3, 8, 8),), dynamic_shapes=[batch])


def test_a_program_keeps_its_dynamic_sizes_and_their_limits():
    module, program = exported()
    model = tw.compile(program)
    for batch in (1, 8):
        assert_runs_as(model, module, torch.randn(batch, 3, 8, 8))
    with pytest.raises(tw.InputError, match=r"exported for .* to 8"):
        model.run({"input": torch.randn(9, 3, 8, 8)})
    copy = pickle.loads(pickle.dumps(open_model(program).in_memory()))
    assert_runs_as(tw.compile(copy), module, torch.randn(3, 3, 8, 8))


def test_a_saved_program_is_inspected_tuned_compiled_and_exported(capsys):
    module, program = exported()
    torch.export.save(program, "net.pt2")
    assert main(["inspect", "net.pt2"]) == 0 and "convolution" in capsys.readouterr().out
    assert main(["tune", "net.pt2", "--trials", "2", "--threads", "1"]) == 0
    assert main(["compile", "net.pt2", "--tuning-records", "net.jsonl", "--threads", "1"]) == 0
    assert_runs_as(tw.load("net.tw"), module, torch.randn(3, 3, 8, 8))
    tw.export(module, "dist", target="c", example_inputs=torch.randn(1, 3, 8, 8))
    assert "model_run" in open("dist/model.h").read()  # noqa: SIM115


def test_records_of_a_module_apply_under_torch_compile(recwarn):
    module, x = nn.Linear(64, 64), torch.randn(2, 9, 64)
    tw.tune(module, example_inputs=x, records="r.jsonl", trials=1, threads=1, quiet=True)
    ours = torch.compile(
        module, backend="tilewright", dynamic=False, options={"records": "r.jsonl", "threads": 1}
    )
    assert_close(ours(x), module(x))
    assert not [w for w in recwarn if "untuned" in str(w.message)]
    with open("r.jsonl") as file:
        assert json.loads(file.readline())["task"].startswith("matmul(float32[2,9,64]")


def test_mistakes_are_named(monkeypatch):
    module, x = nn.Linear(3, 3), torch.ones(3)
    with open("cut.pt2", "wb") as file:
        file.write(b"PK\x03\x04")
    for source, examples, error, message in (
        (module, None, tw.InputError, "needs example_inputs"),
        (module, (x, x), tw.InputError, "do not fit Linear.forward"),
        ("net.onnx", x, tw.InputError, "are for a torch.nn.Module"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            x,
            tw.UnsupportedError,
            r"(?s)cannot trace.*torch.compile",
        ),
        (Function(lambda x: x.lgamma()), x, tw.UnsupportedError, "lgamma"),
        ("cut.pt2", None, tw.ModelError, "is damaged"),
        ("absent.pt2", None, tw.ModelError, "cannot read 'absent.pt2'"),
    ):
        with pytest.raises(error, match=message):
            tw.compile(source, example_inputs=examples)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tw.UnsupportedError, match="pip install 'torch"):
        tw.compile("cut.pt2")
