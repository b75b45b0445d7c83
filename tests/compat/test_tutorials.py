"""Whole scripts, each shaped like one of TVM's tutorials."""

import json
import os
import subprocess
import sys
import tarfile
import warnings

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_array_equal
from onnx_builder import run_onnxruntime
from small_models import assert_close, classifier, convolution
from tilewright.compat.tvm.autotvm.graph_tuner import DPTuner
from tilewright.compat.tvm.relax.frontend.onnx import from_onnx
from tilewright.compat.tvm.relax.frontend.torch import from_exported_program, from_fx

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import auto_scheduler, autotvm, relax, relay, rpc, te
from tilewright.compat.tvm import meta_schedule as ms
from tilewright.compat.tvm.contrib import cc, graph_executor, utils
from tilewright.compat.tvm.driver import tvmc
from tilewright.compat.tvm.driver.tvmc.__main__ import main
from tilewright.compat.tvm.relay import testing
from tilewright.select.records import read_records

pytestmark = pytest.mark.slow

MODEL, FEEDS = classifier("batch")
IMAGE, EXPECTED = FEEDS["image"], run_onnxruntime(MODEL, FEEDS)
SHAPES = {"image": IMAGE.shape}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")


def check(lib):
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.set_input("image", tvm.nd.array(IMAGE))
    module.run()
    assert_close([module.get_output(0).numpy()], EXPECTED)
    return module


def trials(path):
    return [record for record in read_records(path) if record.kind == "trial"]


def test_a_first_tensor_expression_is_saved_as_a_library(whole):
    n = te.var("n")
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute(A.shape, lambda i: A[i] - B[i], name="C")
    s = te.create_schedule(C.op)
    outer, inner = s[C].split(C.op.axis[0], factor=4)
    s[C].parallel(outer)
    s[C].vectorize(inner)
    subtract, temp = tvm.build(s, [B, A, C], "llvm", name="subtract"), utils.tempdir()
    subtract.save(temp.relpath("subtract.o"))
    cc.create_shared(temp.relpath("subtract.so"), [temp.relpath("subtract.o")])
    subtract.export_library(temp.relpath("packed.tar"))
    remote = rpc.LocalSession()
    remote.upload(temp.relpath("packed.tar"))
    for loaded in (tvm.runtime.load_module(temp.relpath("subtract.so")), remote.load_module("packed.tar")):
        for size in (3, 1025):
            a, b, c = (tvm.nd.array(whole(size), remote.cpu()) for _ in range(3))
            loaded(b, a, c)
            assert_array_equal(c.numpy(), a.numpy() - b.numpy())
    with pytest.raises(tw.UnsupportedError, match=r"tw\.export"):
        cc.create_shared("other.so", ["model.onnx"])


def test_a_rocm_kernel_is_saved_and_frozen(tmp_path):
    a, b = te.placeholder((64, 32), name="A"), te.placeholder((32, 64), name="B")
    with pytest.warns(UserWarning, match="code-object-v3 has no effect"):
        target = tvm.target.Target("rocm -mcpu=gfx906 -mattr=-code-object-v3")
    built = tvm.build(te.create_prim_func([a, b, tvm.topi.matmul(a, b)]), target)
    tw.export(built, "frozen", name="matmul", frozen=True)
    description = json.loads((tmp_path / "frozen/matmul.json").read_text())
    assert [x.get("name") for x in description["buffers"]] == ["A", "B", "T_matmul"]
    assert description["arch"] == "gfx906"
    built.imported_modules[0].save("matmul.hsaco")
    assert all((tmp_path / x).read_bytes()[:4] == b"\x7fELF" for x in ("matmul.hsaco", "frozen/matmul.hsaco"))


def test_onnx_runs_through_relay():
    mod, params = relay.frontend.from_onnx(onnx.load("model.onnx"), SHAPES)
    assert "conv" in mod.astext(show_meta_data=False)
    with tvm.transform.PassContext(opt_level=3):
        lib = relay.build(relay.transform.InferType()(mod), target="llvm", params=params)
    assert len(check(lib).benchmark(tvm.cpu(), number=2, repeat=3).results) == 3
    lib.export_library("deploy.tar")
    module = check(tvm.runtime.load_module("deploy.tar"))
    held = module.get_output(0)
    module.run(image=IMAGE[::-1].astype("float64"))
    found = (held, module.get_output(0, tvm.nd.empty((2, 10))))
    assert_close([x.numpy()[::-1] for x in found], EXPECTED * 2)
    assert module.module.time_evaluator("run", tvm.cpu(), number=1)().mean > 0
    assert module.get_input_info() == (SHAPES, {"image": "float32"})

    execute = relay.build_module.create_executor("graph", mod, tvm.cpu(0), "llvm", params).evaluate()
    assert_close([execute(tvm.nd.array(IMAGE)).numpy()], EXPECTED)
    with pytest.raises(tw.InputError, match="Did you mean 'image'"):
        module.set_input("images", IMAGE)
    with pytest.raises(tw.InputError, match="compiled for cpu"):
        lib["default"](tvm.cuda())


def test_a_shape_replaces_the_one_that_the_model_declares():
    check(relay.build(relay.frontend.from_onnx(classifier(batch=1)[0], SHAPES)[0], "llvm"))


def test_relays_params_are_bound_or_else_set():
    mod, params = relay.frontend.from_onnx(MODEL, SHAPES, freeze_params=False)
    bias = list(params)[-1]
    shifted = {**params, bias: params[bias].numpy() + 1}
    graph, lib, rest = relay.build(mod, "llvm", params=shifted)
    bound = graph_executor.create(graph, lib, tvm.cpu())
    bound.run(image=IMAGE, **rest, **shifted)
    unbound = graph_executor.GraphModule(relay.build(mod, "llvm")["default"](tvm.cpu()))
    unbound.load_params(relay.save_param_dict(shifted))
    held = unbound.get_input("image")
    unbound.set_input("image", 0 * IMAGE)
    held.copyfrom(IMAGE)
    unbound.run()
    assert relay.transform.InferType()(mod).functions is not mod.functions
    assert_close([module.get_output(0).numpy() - 1 for module in (bound, unbound)], EXPECTED * 2)
    with pytest.raises(tw.InputError, match="became a constant"):
        bound.set_input(**params)


def test_a_model_is_tuned_by_autotvm():
    mod, params = relay.frontend.from_onnx(MODEL, SHAPES, freeze_params=False)
    ops = (relay.op.get("nn.conv2d"), relay.op.get("nn.dense"))
    tasks = autotvm.task.extract_from_program(mod["main"], target="llvm", params=params, ops=ops)
    assert len(tasks) == 2
    for task in tasks:
        tuner = autotvm.tuner.XGBTuner(task)
        if os.path.exists("tuning.log"):
            tuner.load_history(autotvm.record.load_from_file("tuning.log"))
        tuner.tune(
            n_trial=min(2, len(task.config_space)),
            measure_option=autotvm.measure_option(autotvm.LocalBuilder(), autotvm.LocalRunner()),
            callbacks=[autotvm.callback.progress_bar(2), autotvm.callback.log_to_file("tuning.log")],
        )
        assert tuner.best_flops > 0
    tried = [task.workload[0] for task in tasks for _ in range(min(2, len(task.config_space)))]
    assert [x.task for x in trials("tuning.log")] == tried
    with pytest.warns(UserWarning, match="measures nothing"):
        DPTuner(mod["main"], SHAPES, "tuning.log", ops, "llvm").write_opt_sch2record_file("best.log")
    with autotvm.apply_graph_best("best.log"):
        check(relay.build(mod, target="llvm", params=params))
        with pytest.warns(UserWarning, match="no record in 'best.log'"):
            relay.build(relay.frontend.from_onnx(MODEL, {"image": (1, 16, 12, 12)})[0], "llvm")


def test_a_model_is_tuned_by_the_auto_scheduler():
    mod, params = relay.frontend.from_onnx(MODEL, SHAPES)
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], params, tvm.target.Target("llvm"))
    assert weights == [1] * 4 and tasks[0].compute_dag.flop_ct == 2 * IMAGE.size * 16 * 9
    with pytest.warns(UserWarning, match="no log 'log.json'"):
        auto_scheduler.ApplyHistoryBest("log.json")
    options = auto_scheduler.TuningOptions(4, measure_callbacks=[auto_scheduler.RecordToFile("log.json")])
    auto_scheduler.TaskScheduler(tasks, weights).tune(options)
    assert len(trials("log.json")) == 4
    context = tvm.transform.PassContext(opt_level=3, config={"relay.backend.use_auto_scheduler": True})
    with auto_scheduler.ApplyHistoryBest("log.json"), context:
        check(relay.build(mod, target="llvm", params=params))


def test_a_kernel_is_tuned_by_the_auto_scheduler(whole):
    @auto_scheduler.register_workload
    def product(n):
        a, b = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
        return [a, b, tvm.topi.matmul(a, b)]

    task = tvm.auto_scheduler.SearchTask(func=product, args=(48,), target="llvm")
    log = auto_scheduler.RecordToFile("matmul.json")
    task.tune(auto_scheduler.TuningOptions(num_measure_trials=2, measure_callbacks=[log]))
    sch, args = task.apply_best("matmul.json")
    assert "T_matmul" in task.compute_dag and "T_matmul" in str(tvm.lower(sch, args, simple_mode=True))
    native = tw.build([x.native for x in args], records="matmul.json")
    assert task.print_best("matmul.json") == str(native.schedule)
    tvm.build(sch, args, "llvm")(a := whole(48, 48), b := whole(48, 48), c := np.empty_like(a))
    assert_array_equal(c, a @ b)
    with pytest.raises(tw.InputError, match="own arguments"):
        tvm.build(sch, args[::-1], "llvm")


def test_a_model_is_tuned_by_meta_schedule():
    mod, params = relay.frontend.from_onnx(MODEL, SHAPES)
    extracted = ms.relay_integration.extract_tasks(mod, "llvm", params)
    contexts = [ms.TuneContext(x.dispatched[0], target=x.target, task_name=x.task_name) for x in extracted]
    with ms.Profiler() as profiler:
        database = ms.tune.tune_tasks(
            tasks=contexts, task_weights=[1] * 4, work_dir="work", max_trials_global=2, max_trials_per_task=1
        )
    assert len({x.task for x in trials(database.path)}) == len(database) == 2 and profiler.table()
    again = ms.database.JSONDatabase("work/database_workload.json", "work/database_tuning_record.json")
    check(ms.relay_integration.compile_relay(again, mod, "llvm", params))
    with ms.database.MemoryDatabase(), pytest.warns(UserWarning, match="untuned"):
        relay.build(mod, "llvm")


def test_a_float16_resnet_builds_for_a_t4s_tensor_cores():
    mod, params = testing.resnet.get_workload(num_layers=50, image_shape=(3, 64, 64), dtype="float16")
    lib = ms.relay_integration.compile_relay(None, mod, tvm.target.Target("nvidia/nvidia-t4"), params)
    assert lib.program.arch == "sm_75" and "mma.sync" in lib.get_lib().imported_modules[0].get_source()


def test_mixed_precision_brings_a_float32_model_to_tensor_cores():
    mod, _ = relay.frontend.from_onnx(convolution(64, 16)[0])
    mixed = tvm.transform.Sequential([relay.transform.ToMixedPrecision("float16")])(mod)
    sources = [relay.build(x, "nvidia/nvidia-t4").get_lib().get_source() for x in (mod, mixed)]
    assert ["mma.sync" in source for source in sources] == [False, True]


def test_onnx_is_tuned_and_run_through_relax():
    mod, params = relax.frontend.detach_params(from_onnx(MODEL, keep_params_in_input=True))
    mod = relax.transform.LegalizeOps()(relax.transform.DecomposeOpsForInference()(mod))
    mod = relax.get_pipeline("static_shape_tuning", target="llvm", total_trials=2)(mod)
    assert len(trials("tuning_logs/records.jsonl")) == 2
    vm = relax.VirtualMachine(tvm.compile(mod, target="llvm"), tvm.cpu())
    assert_close([vm["main"](tvm.runtime.tensor(IMAGE), *params["main"]).numpy()], EXPECTED)
    vm.set_input("main", given := IMAGE[:1].copy(), *params["main"])
    given[:] = 0
    vm.invoke_stateful("main")
    vm["main"](given, *params["main"])
    assert_close([vm.get_outputs("main").numpy()], [EXPECTED[0][:1]])
    with pytest.raises(tw.InputError, match="takes 5 arguments"):
        vm["main"](IMAGE)


def torch_model():
    """The model and its answer. Its batch norm has statistics of its own."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(16, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10))
    model(3 * torch.from_numpy(IMAGE))
    return model.eval(), model(torch.from_numpy(IMAGE)).detach().numpy()


def test_pytorch_runs_through_relax():
    model, expected = torch_model()
    program = torch.export.export(model, (torch.from_numpy(IMAGE),))
    mod, params = relax.frontend.detach_params(from_exported_program(program, keep_params_as_input=True))
    with tvm.target.Target("llvm") as target:
        mod = relax.get_pipeline("zero")(mod)
    tvm.compile(mod, target=target).export_library("model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())
    weights = [tvm.runtime.tensor(x, tvm.cpu()) for x in params["main"]]
    results = vm["main"](tvm.runtime.tensor(IMAGE), *weights)
    assert isinstance(results, tvm.ir.Array)
    assert_close([results[0].numpy()], [expected])
    weights[5].copyfrom(weights[5].numpy() + 1)  # the last bias
    assert_close([vm["main"](IMAGE, *weights)[0].numpy() - 1], [expected])

    unwrapped = from_exported_program(program, unwrap_unit_return_tuple=True)
    for mod in (unwrapped, from_fx(torch.fx.symbolic_trace(model), [(IMAGE.shape, "float32")])):
        vm = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())
        assert_close([vm["main"](IMAGE).numpy()], [expected])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_runs_through_relay_and_tvmc():
    model, expected = torch_model()
    scripted = torch.jit.trace(model, torch.from_numpy(IMAGE)).eval()
    mod, params = relay.frontend.from_pytorch(scripted, [("input0", IMAGE.shape)])
    assert_array_equal(params["0.weight"].numpy(), model[0].weight.detach())
    module = graph_executor.GraphModule(relay.build(mod, "llvm", params=params)["default"](tvm.cpu()))
    module.run(input0=IMAGE)
    scripted.save("model.pth")
    result = tvmc.run(tvmc.compile(tvmc.load("model.pth", shape_dict=SHAPES), "llvm"), "cpu", inputs=FEEDS)
    assert_close([module.get_output(0).numpy(), result.outputs["output_0"]], [expected] * 2)


def test_tvmc_from_python():
    model = tvmc.load("model.onnx", shape_dict=SHAPES)
    assert len(trials(tvmc.tune(model, target="llvm", trials=2, enable_autoscheduler=True))) == 2
    model.save("saved.tar")
    model = tvmc.TVMCModel(model_path="saved.tar")
    assert len(trials(model.default_tuning_records_path())) == 2
    tvmc.compile(model, target="llvm", package_path="package")
    result = tvmc.run(tvmc.TVMCPackage(package_path="package"), device="cpu", inputs=FEEDS, benchmark=True)
    assert_close([result.get_output("output_0")], EXPECTED)
    assert len(result.times.results) == 10 and "output_0" in str(result)
    with pytest.raises(tw.InputError, match="destroy an input"):
        tvmc.compile(model, target="llvm", package_path="saved.tar")


def test_tvmc_as_a_command(capsys):
    warnings.simplefilter("always")  # which the command prints
    shapes = ["--input-sh", "image:[2,16,12,12]", "--target", "llvm", "model.onnx"]
    assert main(["tune", "--tri", "2", "--number", "3", "--out", "records.json", *shapes]) == 0
    assert len(trials("records.json")) == 2 and "does not use number" in capsys.readouterr().err
    assert main(["compile", "--tu", "records.json", "--dump-c", "asm,relay", "-o", "model.tar", *shapes]) == 0
    with tarfile.open("model.tar") as archive:
        assert archive.getnames() == ["mod.so"] and os.path.getsize("model.tar.asm")
    np.savez("cat", **FEEDS)
    command = "-m tilewright.compat.tvm.driver.tvmc run --input cat.npz --output out.npz --print-ti model.tar"
    assert "mean" in subprocess.check_output([sys.executable, *command.split()], text=True)
    assert_close([np.load("out.npz")["output_0"]], EXPECTED)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile model.onnx -o model.onnx", "destroy an input"),
        ("compile model.onnx --target-llvm-mcpu z80", "unknown CPU 'z80'"),
        ("compile model.tflite", "Export it to ONNX"),
        ("tune model.onnx -o log --rpc-tracker localhost", "docs/cluster.md"),
        ("run model.onnx", "no archive with mod.so"),
    ],
)
def test_tvmc_says_what_is_wrong(capsys, command, message):
    assert main(command.split()) == 1 and message in capsys.readouterr().err
