"""`torch.compile(model, backend="tilewright")` acts as eager mode does."""

import contextlib
import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from fake_drivers import fake_driver
from fake_drivers.tensors import Stream
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.compat.pytorch import devices, graph, weights

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def compiles(monkeypatch):
    """Each model that has been compiled."""
    found, real = [], graph.driver.compile
    monkeypatch.setattr(graph.driver, "compile", lambda *a, **k: found.append(real(*a, **k)) or found[-1])
    return found


def compiled(model, **keywords):
    return torch.compile(model, backend="tilewright", **{"fullgraph": True, **keywords})


def assert_as_eager(ours, model, *inputs):
    assert_close(ours(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)


def test_weights_are_constants_and_a_dynamic_shape_compiles_once(compiles):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    ).eval()
    model[1].running_mean.normal_()
    ours = compiled(model, dynamic=True)
    for shape in ((2, 3, 9, 12), (4, 3, 16, 7), (5, 3, 5, 5)):
        assert_as_eager(ours, model, torch.randn(shape))
    assert [len(x.inputs) for x in compiles] == [1]


CHANGES = {
    "state dict": lambda m: m.load_state_dict(nn.Linear(8, 4).state_dict()),
    "assigned state dict": lambda m: m.load_state_dict(nn.Linear(8, 4).state_dict(), assign=True),
    "in place": lambda m: m.weight.mul_(2),
    "one element of data": lambda m: m.weight.data.__setitem__((3, 5), 7),
    "new data": lambda m: setattr(m.weight, "data", torch.randn(4, 8)),
    "new parameter": lambda m: setattr(m, "bias", nn.Parameter(torch.randn(4))),
    "through NumPy": lambda m: m.weight.detach().numpy().fill(3),
}


def test_a_result_is_never_stale(compiles):
    model, x = nn.Linear(8, 4), torch.randn(2, 8)
    ours = compiled(model)
    for change in CHANGES.values():
        for _ in range(graph._FEW_CALLS + 1):
            assert_as_eager(ours, model, x)
        change(model)
    assert_as_eager(ours, model, x)
    assert [len(x.inputs) for x in compiles] == [1] * (len(CHANGES) + 1)


@pytest.mark.parametrize("made", ["from an array", "then viewed", "in inference mode", "shared"])
def test_a_change_that_pytorch_does_not_count_is_seen(made):
    with torch.inference_mode(made == "in inference mode"), torch.no_grad():
        model, x, array = nn.Linear(8, 4), torch.randn(2, 8), np.ones((4, 8), np.float32)
        if made == "from an array":
            model.weight = nn.Parameter(torch.from_numpy(array))
        elif made == "shared":
            model.share_memory()
        if made != "from an array":
            array = model.weight.detach().numpy() if made == "then viewed" else model.weight.data
        ours = compiled(model)
        for array[1, 2] in (0, 0, 0, 5):
            assert_as_eager(ours, model, x)


def test_two_graphs_both_see_a_change_to_a_weight_that_they_share():
    model, x = nn.Linear(8, 4), torch.randn(2, 8)
    functions = [lambda x: model(x) + 1, lambda x: model(x).relu()]
    pairs = [(compiled(f), f) for f in functions]
    for model.weight.data[0, 0] in (1, 1, 1, 2):
        for ours, eager in pairs:
            assert_as_eager(ours, eager, x)


def test_weights_that_stay_are_not_read_again_even_from_a_checkpoint(tmp_path, monkeypatch, compiles):
    save_file(nn.Linear(8, 4).state_dict(), tmp_path / "w")
    model, x, looks, real = nn.Linear(8, 4), torch.randn(2, 8), [], weights.Watch._look
    model.load_state_dict(load_file(tmp_path / "w"), assign=True)
    ours = compiled(model)
    ours(x), ours(x)
    monkeypatch.setattr(weights.Watch, "_look", lambda *a: looks.append(a) or real(*a))
    assert_as_eager(ours, model, x)
    assert not looks or sys.platform != "linux"
    model.weight.data_ptr()  # which might have been for writing
    assert_as_eager(ours, model, x)
    assert looks and len(compiles) == 1


def test_instances_of_one_class_keep_their_own_weights_until_they_are_dropped(compiles):
    models, x = [nn.Linear(8, 4) for _ in range(4)], torch.randn(2, 8)
    for model in models * 2:
        assert_as_eager(compiled(model), model, x)
    assert [len(x.inputs) for x in compiles] == [1] * 4
    engine = weakref.ref(graph.engine_of(compiles.pop(1)))
    del models[1]
    gc.collect()
    assert engine() is None


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x, log):
        self.total += x.sum(0)
        self.average = 0.5 * (self.average + x[0])
        log[1:, 0] = x[1:, 2]
        return self.norm(x.relu_()) + self.total + self.average


def test_buffers_and_inputs_change_as_in_eager_mode_with_no_compiling_at_each_call(compiles):
    model = Tracker()
    ours = compiled(twin := copy.deepcopy(model))
    for _ in range(7):
        given = [torch.randn(4, 3), torch.zeros(4, 2)]
        same = copy.deepcopy(given)
        assert_close([ours(*same), same, twin.state_dict()], [model(*given), given, model.state_dict()])
    assert len(compiles) <= 3


def test_a_weight_that_keeps_changing_becomes_an_input(compiles):
    model, x = nn.Linear(8, 4), torch.randn(2, 8)
    ours = compiled(model)
    for _ in range(7):
        model.bias.add_(1)
        assert_as_eager(ours, model, x)
    assert [len(x.inputs) for x in compiles] == [1, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_pass_without_copies_and_keep_their_strides(dtype, monkeypatch):
    def function(x):
        return (x * 2).transpose(1, 2), x.shape[0] + 1, x[1:]

    seen, real = [], graph.LocalEngine.run
    monkeypatch.setattr(graph.LocalEngine, "run", lambda *a: seen.append((a[1], real(*a))) or seen[-1][1])
    x = torch.randn(2, 3, 4, 5).to(dtype=dtype, memory_format=torch.channels_last)
    got, expected = compiled(function, dynamic=True)(x), function(x)
    assert_close(got, expected, check_stride=True)
    ((feeds, results),) = seen
    assert [(a.ctypes.data, a.flags.c_contiguous) for a in feeds.values()] == [(x.data_ptr(), True)]
    assert got[0].data_ptr() in {a.ctypes.data for a in results.values()}
    assert got[2].data_ptr() == expected[2].data_ptr()


VIEWS = {
    "crop": lambda x: x[:, : x.shape[1] // 2],
    "later rows": lambda x: (x[x.shape[0] // 2 :], x + 1),
    "chunks": lambda x: x.chunk(2, 1),
    "broadcast": lambda x: x[0].expand(x.shape[0] + 1, -1),
    "a result and its part": lambda x: (y := x * 2, y[:, 1:3], y.detach()),
    "gaps": lambda x: (x + 1).t()[::2],
    "bits": lambda x: (y := x * 2, y[1].view(torch.int32)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_eager_modes_strides_and_shares_its_memory(name):
    def sharing(x, results):
        listed = [x, *(results if isinstance(results, tuple) else [results])]
        storages = [y.untyped_storage().data_ptr() for y in listed]
        return [(storages.index(s), y.storage_offset(), y.stride()) for s, y in zip(storages, listed)]

    ours = compiled(function := VIEWS[name])
    for rows, columns in ((4, 6), (5, 8), (7, 10)):
        x = torch.randn(rows + 1, columns)[rows % 2 :]
        assert_close(got := ours(x), wanted := function(x))
        assert sharing(x, got) == sharing(x, wanted)


def test_changes_to_diagonals_and_to_overlapping_inputs():
    def function(a, b):
        a.add_(1)
        y = b * 2
        y.diagonal(1).zero_()
        return y.fill_diagonal_(7)

    ours, theirs = (x := torch.randn(5, 4)), x.clone()
    assert_close((compiled(function)(ours[:4], ours[1:]), ours), (function(theirs[:4], theirs[1:]), theirs))


@pytest.mark.parametrize("keywords", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_quick_path_of_pytorchs_own_encoder(keywords):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **keywords).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    for masks in ((), (None, padding), (torch.ones(5, 5, dtype=torch.bool).triu(1), padding)):
        assert_as_eager(compiled(layer), layer, x, *masks)


def test_a_geometry_that_follows_from_sizes_compiles_for_each():
    def function(x, w):
        return nn.functional.avg_pool2d(nn.functional.conv2d(x, w, groups=x.shape[1]), 9999, ceil_mode=True)

    ours = compiled(function)
    for channels, n in ((2, 6), (3, 7), (3, 9)):
        assert_as_eager(ours, function, torch.randn(2, channels, n, n), torch.randn(channels, 1, 3, 3))
    with pytest.raises(tw.UnsupportedError, match="must not depend on a dynamic size"):
        module = type(
            "Pool",
            (nn.Module,),
            {"forward": lambda _, x: torch.conv1d(x, torch.ones(1, 2, 1), padding=x.shape[0])},
        )()
        tw.compile(module, example_inputs=torch.randn(3, 2, 12), input_shapes={"x": ("n", 2, 12)})


def test_python_numbers_that_vary_are_inputs():
    def function(x, count, factor):
        return x[:count] * factor / x.shape[1] ** 0.5 + count

    ours = compiled(function, dynamic=True)
    for arguments in ((torch.randn(9, 4), 3, 0.5), (torch.randn(7, 6), 5, -2.5)):
        assert_as_eager(ours, function, *arguments)


def test_random_numbers_follow_the_seed():
    ours, draws = compiled(lambda x: x + torch.rand_like(x)), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(ours(torch.zeros(1000)))
    assert draws[0].equal(draws[2]) and not draws[0].equal(draws[1]) and 0.45 < draws[0].mean() < 0.55


def test_a_graph_with_a_tensor_on_a_gpu_runs_there_on_the_current_stream(monkeypatch, compiles):
    """This PyTorch has no GPU, so the inputs only claim to be on one."""
    claimed = {"placeholder": torch.device("cuda", 1)}
    monkeypatch.setattr(devices, "_device_of", lambda node: claimed.get(node.op, torch.device("cpu")))
    with fake_driver("cuda", count=2) as gpu:
        asked = []
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda x: asked.append(x) or Stream(gpu, x.index))
        assert_as_eager(compiled(model := nn.Linear(8, 4)), model, torch.randn(3, 8))
        assert asked == [claimed["placeholder"]] and "cuda" in repr(compiles.pop())


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_that_pytorch_calls_on_gpus(kind):
    q, k, v, bias = (*torch.randn(3, 2, 2, 8, 8), None if kind == "flash" else torch.randn(2, 2, 8, 8))
    attend = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    rest = (0.0, True) if bias is None else (bias, False)
    module = type("Attend", (nn.Module,), {"forward": lambda _, q: attend(q, k, v, *rest, scale=0.3)[0]})()
    expected = nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, scale=0.3)
    assert_close(torch.tensor(tw.compile(module, example_inputs=q).run({"q": q.numpy()})["output"]), expected)


def test_options_reach_the_compiler(compiles):
    model, x = nn.Linear(256, 256), torch.randn(32, 256)
    got = compiled(model, options={"precision": "float16", "threads": 1})(x)
    assert 1e-5 < (got - model(x)).abs().max() < 3e-3 and compiles[0].threads == 1


def test_a_call_that_needs_gradients_is_refused():
    model, x = nn.Linear(8, 4), torch.randn(2, 8)
    ours = compiled(model)
    assert_as_eager(ours, model, x)
    with torch.enable_grad():
        with pytest.raises(tw.UnsupportedError, match=r"needs gradients.*torch.no_grad"):
            ours(x)
        model.requires_grad_(False)
        assert_as_eager(ours, model, x)


@pytest.mark.parametrize(
    ("function", "keywords", "error", "message"),
    [
        (
            lambda x: torch.linalg.det(x),
            {},
            tw.UnsupportedError,
            r"aten._linalg_det.* at test_pytorch.py:\d+",
        ),
        (lambda x: torch.fft.fft(x).abs(), {}, tw.UnsupportedError, "complex64 tensors"),
        (lambda x: x + 1, {"options": {"thread": 1}}, tw.InputError, "Did you mean 'threads'"),
        (lambda x: x + 1, {"mode": "max-autotune"}, tw.InputError, "is for Inductor"),
        (lambda x: x.index_select(0, x[0].long() - 2), {}, tw.InputError, "valid range is 0 to 2"),
    ],
)
def test_what_cannot_be_done_is_named(function, keywords, error, message):
    with pytest.raises(error, match=message):
        compiled(function, **keywords)(torch.ones(3, 3))


def test_nothing_else_imports_pytorch():
    code = "import sys, tilewright as tw, tilewright.cli, tilewright.compiler; tw.compile, tw.export, tw.tune"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def tokens(batch, length):
    return {
        "input_ids": torch.randint(5, 99, (batch, length)),
        "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long(),
    }


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_a_transformer_matches_at_several_sizes(family):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=99, num_hidden_layers=1, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    ours = compiled(model, dynamic=True, fullgraph=False)
    for feeds in (tokens(2, 7), tokens(3, 19)):
        assert_close(ours(**feeds)[0], model(**feeds)[0], rtol=1e-4, atol=1e-5)
