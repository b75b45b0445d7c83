"""Race Tilewright against PyTorch (cuBLAS and cuDNN) on an NVIDIA GPU. Nothing is downloaded.

    pip install ".[cuda]" torch torchvision
    python benchmarks/gpu.py --tune 60

Both sides replay a CUDA graph and are timed by device events, with their inputs already on the device.
PyTorch gets its best form: batch norms folded, cuDNN's autotuner on, and the faster memory format. In
float32 it keeps its default of TF32 convolutions, which round more than ours do.
"""

import argparse
import copy
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import tilewright as tw
from tilewright.backends import compile_kernel
from tilewright.driver import compile_program
from tilewright.options import Options
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.target import parse_target

ROUNDS, PASSES = 24, 10  # each round times that many passes of each side


def replayed(function):
    """A timer of one call, as the mean over a graph of PASSES calls."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for _ in range(PASSES):
            function()

    def seconds():
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed one is launched
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / PASSES

    return seconds


def race(title, program, inputs, want, peers):
    """`peers` are timers of equal forms, of which the fastest is raced. `want` is in float64."""
    executable, got = GpuExecutable(program), np.empty(want.shape, program.outputs[0].dtype)
    executable.run(inputs, [got])
    peer = min(peers, key=lambda timer: min(timer() for _ in range(3)))

    def ours():
        executable.time(PASSES)
        return executable.time(PASSES)

    rounds = [(peer(), ours(), peer()) for _ in range(ROUNDS)]
    speed, noise = (statistics.median(r[0] / r[n] for r in rounds) for n in (1, 2))
    theirs, mine = (statistics.median(r[n] for r in rounds) * 1e6 for n in (0, 1))
    error = np.abs(got - want).max() / np.abs(want).max()
    print(f"| {title} | {theirs:.0f} | {mine:.0f} | {speed:.2f} | {noise:.2f} | {error:.1e} |", flush=True)


def race_matmul(size, dtype, seconds, records):
    a, b = (tw.te.placeholder((size, size), dtype, name) for name in "ab")
    tensors, arrays = [a, b, tw.ops.matmul(a, b)], np.random.randn(2, size, size).astype(dtype)
    x, y = (torch.from_numpy(array).cuda() for array in arrays)
    want, peer = (x.double() @ y.double()).cpu().numpy(), replayed(lambda: x @ y)
    for tuned in (False, True)[: 1 + bool(seconds)]:
        if tuned:
            tw.tune(tensors, target="cuda", records=records, seconds=seconds, quiet=True)
        plan = tw.build(tensors, target="cuda", records=records if tuned else None).schedule.plan
        program = compile_kernel(plan, parse_target("cuda")).program({})
        race(
            f"matmul {size} | {dtype} | {'tuned' if tuned else 'untuned'}",
            program,
            list(arrays),
            want,
            [peer],
        )


def race_model(name, batch, precisions, seconds, folder):
    network, image = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224)
    for module in network.modules():
        module.momentum = 1.0
    network(torch.randn(2, 3, 224, 224))  # sets the batch norms, so that activations have ordinary sizes
    network, path, records = network.eval(), folder / "model.onnx", folder / "records.jsonl"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (image,), path, dynamo=False)
    want = copy.deepcopy(network).double().cuda()(image.double().cuda()).cpu().numpy()
    for precision in precisions:
        forms = [
            {"device": "cuda", "dtype": getattr(torch, precision), "memory_format": memory}
            for memory in (torch.contiguous_format, torch.channels_last)
        ]
        pairs = [(fuse(network).to(**form), image.to(**form)) for form in forms]
        peers = [replayed(lambda net=net, x=x: net(x)) for net, x in pairs]
        for tuned in (False, True)[: 1 + bool(seconds)]:
            if tuned:
                tw.tune(
                    path, target="cuda", records=records, seconds=seconds, precision=precision, quiet=True
                )
            options = Options(records=records if tuned else None, precision=precision)
            program = compile_program(path, parse_target("cuda"), options)
            title = f"{name}, batch {batch} | {precision} | {'tuned' if tuned else 'untuned'}"
            race(title, program, [image.numpy()], want, peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tune", type=float, default=0, help="seconds for a model, and a third for a matmul")
    parser.add_argument("--matmuls", type=int, nargs="*", default=[4096])
    parser.add_argument(
        "--models", nargs="*", default=["resnet50"], help="torchvision's, as NAME or NAME:BATCH"
    )
    parser.add_argument("--precisions", nargs="+", default=["float16", "float32"])
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    print(
        "| Workload | Precision | Schedules | PyTorch µs | Ours µs | Speed | PyTorch / itself | Our error |"
    )
    print("| --- | --- | --- | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for size in args.matmuls:
            for precision in args.precisions:
                race_matmul(size, precision, args.tune / 3, Path(folder, "records.jsonl"))
        for name, _, batch in (model.partition(":") for model in args.models):
            race_model(name, int(batch or 1), args.precisions, args.tune, Path(folder))


if __name__ == "__main__":
    main()
