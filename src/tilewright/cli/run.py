"""`tilewright run`: run a model here or on a worker, and print its outputs, its times and its profile."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.cli import flags
from tilewright.cli.printing import print_json, tensors_json
from tilewright.errors import InputError, OpenInputsError, plural, printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tilewright.report.roofline import Roofline
    from tilewright.runtime.model import AnyProgram, Engine, KernelProfile
    from tilewright.target import Device

Feeds: TypeAlias = "dict[str, NDArray[Any]]"

_DEFAULT_REPEATS = 10


def add_run(commands: flags.Subcommands) -> None:
    parser = commands.add("run", "run a model", "model.tw -i in.npz -o out.npz --print-time", _run)
    flags.model_flags(parser, "an ONNX or .tw file")
    flags.inputs_flag(parser)
    parser.add_argument(
        "-o", "--outputs", metavar="FILE", help="an .npz file to write, with keys output_0, ..., or an .npy"
    )
    parser.add_argument(
        "--fill-mode",
        choices=("zeros", "ones", "random"),
        default="random",
        help="how to make the inputs that are not given (default: random)",
    )
    parser.add_argument("--device", type=_device, help="which GPU to run on, as in 1, cuda or cuda:1")
    parser.add_argument("--print-time", action="store_true", help="print how long a run takes")
    parser.add_argument(
        "--profile", action="store_true", help="print each kernel's time against the roofline"
    )
    parser.add_argument(
        "--print-top", type=flags.count, metavar="N", help="print the first output's largest values"
    )
    parser.add_argument("--repeat", type=flags.count, metavar="N", help="the runs to time (default: 10)")
    flags.scheduler_flags(parser, "run on a worker of this scheduler")
    flags.json_flag(parser)


def _device(text: str) -> tuple[str | None, int | None]:
    """A kind, an ordinal or both. `cl` is tvmc's name for OpenCL."""
    match = re.fullmatch(r"(?:(cpu|cuda|rocm|metal|opencl|cl|webgpu)(?::|$))?([0-9]{1,9})?", text.lower())
    if not (match and text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as 1, cuda or cuda:1")
    kind = "opencl" if match[1] == "cl" else match[1]
    return kind, int(match[2]) if match[2] else None


def _run(args: argparse.Namespace) -> None:
    from tilewright.cli.arrays import add_random_inputs, given_inputs, input_paths, write_outputs
    from tilewright.cli.files import result_path
    from tilewright.runtime.containers import tensors_in

    suffix = ".npy" if (args.outputs or "").lower().endswith(".npy") else ".npz"
    path = args.outputs and result_path(args, args.outputs, suffix, *input_paths(args))
    feeds = given_inputs(args)
    say: Callable[[str], None] = (lambda _: None) if args.json else print
    load = _on_a_worker if flags.is_remote(args) else _here
    with load(args, feeds) as engine:
        made_up = add_random_inputs(engine.inputs, feeds, args.input_shapes or {}, args.fill_mode)
        if made_up:
            say(f"Inputs made up ({args.fill_mode}): {', '.join(repr(spec.name) for spec in made_up)}")
        chosen = [
            f"{x.name}:{list(feeds[x.name].shape)[x.is_sequence :]}" for x in made_up if x.symbolic_dims
        ]
        if chosen:
            say(f'Their symbolic dimensions are as for --input-shapes "{printable(" ".join(chosen))}"')
        by_name = engine.run(feeds)
        arrays, outputs = {}, []
        for number, spec in enumerate(engine.outputs):
            if not (tensors := tensors_in(by_name[spec.name])):
                say(f"output_{number} is {spec.name!r}, which is empty")
            for k, array in enumerate(tensors):
                key = f"output_{number}_{k}" if spec.is_sequence else f"output_{number}"
                arrays[key] = array
                outputs.append(replace(spec, shape=array.shape))
                say(f"{key} is {spec.name!r}: {spec.dtype}{list(array.shape)}")
        if path:
            write_outputs(path, arrays)
        result: dict[str, object] = {"outputs": tensors_json(outputs), "made_up": [x.name for x in made_up]}
        repeats = args.repeat or _DEFAULT_REPEATS
        if args.print_top and arrays:
            result["top"] = _top(next(iter(arrays.values())), args.print_top, say)
        if args.print_time or args.repeat:
            where = engine.where
            if engine.program.kind != "cpu" and not args.scheduler:
                where += ", with the copies"
            result["time"] = _times([seconds * 1e3 for seconds in engine.time(feeds, repeats)], where, say)
        if args.profile:
            result["profile"] = _profile(engine, feeds, repeats, say)
    if args.json:
        print_json(result)


@contextmanager
def _here(args: argparse.Namespace, feeds: Feeds) -> Iterator[Engine]:
    from tilewright.cli.files import is_compiled
    from tilewright.runtime import read_program

    program = read_program(args.model) if is_compiled(args) else _compile(args, flags.device_of(args), feeds)
    yield _on_device(program, args.device).engine(args.threads)


@contextmanager
def _on_a_worker(args: argparse.Namespace, feeds: Feeds) -> Iterator[Engine]:
    from tilewright.cli.files import is_compiled
    from tilewright.cluster.remote_model import RemoteEngine, runner_for
    from tilewright.cluster.remote_runner import connect
    from tilewright.runtime import read_program

    if args.profile:
        raise InputError("--profile measures this machine. Leave it out, or run the command on the worker.")
    if args.device and args.device[1] is not None:
        raise InputError("each worker has its own device. Choose among them with --target, not --device.")
    saved = read_program(args.model) if is_compiled(args) else None
    if saved:
        runner = runner_for(saved, args.scheduler, args.threads, args.certificates)
    else:
        runner = connect(args.scheduler, args.target, args.threads, args.certificates)
    with closing(runner):
        program = saved or _compile(args, runner.device, feeds)
        yield RemoteEngine(_on_device(program, args.device), runner)


def _compile(args: argparse.Namespace, device: Device, feeds: Feeds) -> AnyProgram:
    """Inputs that must be constants are taken out of `feeds` and of the flags."""
    from tilewright.cli.files import opened_model
    from tilewright.driver import compile_program
    from tilewright.frontend import fed_shapes

    shapes = fed_shapes(opened_model(args).ports()[0], feeds) | (args.input_shapes or {})
    values = {**(args.input_values or {})}
    while True:
        try:
            options = replace(flags.options_of(args), input_shapes=shapes, input_values=values)
            program = compile_program(opened_model(args), device, options)
            args.input_shapes = {name: x for name, x in shapes.items() if name not in values}
            return program
        except OpenInputsError as needed:
            if not needed.values or not feeds.keys() >= {*needed.values}:
                raise
            values |= {name: feeds.pop(name) for name in needed.values}


def _on_device(program: AnyProgram, device: tuple[str | None, int | None] | None) -> AnyProgram:
    kind, index = device or (None, None)
    if kind not in (None, program.kind) or (index and program.kind == "cpu"):
        raise InputError(
            f"the model is compiled for {program.kind}, and --device cannot change that. Use --target."
        )
    return program if index is None else program.on_device(index)


# What is printed on request. Each function says its lines, and returns the same facts for --json.


def _top(output: NDArray[Any], count: int, say: Callable[[str], None]) -> list[dict[str, float]]:
    values = output.ravel().astype("float64")
    top = [{"index": int(at), "value": float(values[at])} for at in (-values).argsort(kind="stable")[:count]]
    say(f"{'index':>8}  value")
    for entry in top:
        say(f"{entry['index']:8}  {entry['value']:.6g}")
    return top


def _times(times: list[float], where: str, say: Callable[[str], None]) -> dict[str, object]:
    import numpy as np

    figures = {"mean": np.mean(times), "median": np.median(times), "max": max(times), "min": min(times)}
    figures["std"] = np.std(times)
    say(f"Time of {len(times)} runs on {where}:")
    say("".join(f"{name + ' (ms)':>13}" for name in figures))
    say("".join(f"{value:13.4f}" for value in figures.values()))
    return {**{f"{name}_ms": value for name, value in figures.items()}, "runs_ms": times}


def _profile(engine: Engine, feeds: Feeds, runs: int, say: Callable[[str], None]) -> list[dict[str, object]]:
    """Where a run's time goes and, on a CPU, how far each kernel is from the roofline."""
    from tilewright.report.roofline import Roofline
    from tilewright.runtime.model import Model, profile

    kernels = profile(Model(engine), feeds, runs)
    roofline = Roofline.of(kernels, engine.threads) if engine.program.kind == "cpu" else None
    say("\n".join(_profile_lines(kernels, runs, roofline)))
    return [
        {
            "number": k.number,
            "name": k.spec.name,
            "operators": k.spec.operators,
            "calls": k.calls,
            "ms": k.seconds * 1e3,
            "operations": k.operations,
            "weight_bytes": k.weight_bytes,
            "other_bytes": k.other_bytes,
            "roofline_ms": roofline.least_time(k)[0] * 1e3 if roofline else None,
        }
        for k in kernels
    ]


def _profile_lines(kernels: Sequence[KernelProfile], runs: int, roofline: Roofline | None) -> Iterator[str]:
    from tilewright.report.plots import operation_unit

    whole = sum(k.seconds for k in kernels)
    if roofline:
        yield f"Kernels, by the median of {runs} runs on {plural(roofline.cpu.threads, 'thread')}:"
    else:
        yield f"Kernels, each alone by the device's clock, and by the median of {runs} runs:"
    unit = f"G{operation_unit(k.spec.arithmetic for k in kernels)}/s"
    heading = f"{'of roofline':>17}" if roofline else ""
    yield f"{'#':>4}{'ms':>10}{'share':>7}{unit:>9}{'GB/s':>7}{heading}  kernel"
    for k in kernels:
        cell = ""
        if roofline:
            least, limit = roofline.least_time(k)
            cell = f"{least / k.seconds:9.0%} {limit:7}"
        flops, moved = (n / k.seconds / 1e9 for n in (k.operations, k.weight_bytes + k.other_bytes))
        rate = f"{flops:.1f}" if k.operations else "-"  # only sums of products are counted
        calls = f", {k.calls} calls" if k.calls > 1 else ""
        yield (
            f"{k.number:4}{k.seconds * 1e3:10.3f}{k.seconds / whole:7.1%}{rate:>9}{moved:7.1f}{cell}  "
            f"{' + '.join(k.spec.operators)} [{k.spec.shapes}] {k.spec.name!r}{calls}"
        )
    if not roofline:
        yield f"In all {whole * 1e3:.3f} ms."
        return
    least = sum(roofline.least_time(k)[0] for k in kernels)
    yield f"In all {whole * 1e3:.3f} ms, and {least * 1e3:.3f} ms at the roofline."
    peaks = [
        f"{rate / 1e9:.0f} G{operation_unit([kind])}/s in {kind}" for kind, rate in roofline.peaks.items()
    ]
    reading = f"{roofline.weight_rate / 1e9:.0f} GB/s over {roofline.weight_bytes / 1e6:.1f} MB of weights"
    yield f"This machine's roofline: {', '.join([*peaks, reading])}."
