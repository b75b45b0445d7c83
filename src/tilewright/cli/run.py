"""`tilewright run`."""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.cli.arrays import given_inputs, input_paths, write_outputs
from tilewright.cli.files import is_compiled, onnx_model, result_path
from tilewright.cli.filling import complete_feeds
from tilewright.cli.flags import is_remote
from tilewright.cli.printing import print_json, tensors_json
from tilewright.errors import InputError, OpenInputsError, printable
from tilewright.report.plots import counted
from tilewright.runtime import Model, Program, read_program
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.model import profile

if TYPE_CHECKING:
    from tilewright.target import Target

Feeds: TypeAlias = dict[str, NDArray[Any]]
Timer: TypeAlias = Callable[[int], list[float]]  # the milliseconds of so many runs

_DEFAULT_REPEATS = 10


def execute(args: argparse.Namespace) -> None:
    suffix = ".npy" if (args.outputs or "").lower().endswith(".npy") else ".npz"
    path = args.outputs and result_path(args, args.outputs, suffix, *input_paths(args))
    feeds = given_inputs(args)
    with (_on_a_worker if is_remote(args) else _here)(args, feeds) as (model, timer, where):
        _run(model, timer, where, args, feeds, path)


@contextmanager
def _here(args: argparse.Namespace, feeds: Feeds) -> Iterator[tuple[Model, Timer, str]]:
    program = _on_device(
        read_program(args.model) if is_compiled(args) else _compile(args, args.target, feeds), args.device
    )
    model = Model(program.engine(args.threads))
    gpu = isinstance(program, GpuProgram) and f"{program.kind} device {program.device}, with the copies"
    where = gpu or counted(model.threads, "thread")
    yield model, lambda runs: [run_milliseconds(model, feeds) for _ in range(runs)], where


@contextmanager
def _on_a_worker(args: argparse.Namespace, feeds: Feeds) -> Iterator[tuple[Model, Timer, str]]:
    from tilewright.cluster.remote_model import RemoteEngine, rig_for
    from tilewright.cluster.remote_rig import connect

    if args.profile:
        raise InputError("--profile measures this machine. Leave it out, or run the command on the worker.")
    if args.device and args.device[1] is not None:
        raise InputError("each worker has its own device. Choose among them with --target, not --device.")
    if saved := is_compiled(args) and read_program(args.model):
        rig = rig_for(saved, args.scheduler, args.threads, args.certificates)
    else:
        rig = connect(args.scheduler, args.target, args.threads, args.certificates)
    with closing(rig):
        engine = RemoteEngine(_on_device(saved or _compile(args, rig.device, feeds), args.device), rig)
        yield (
            Model(engine),
            lambda runs: [seconds * 1e3 for seconds in engine.time(feeds, runs)],
            engine.where,
        )


def _run(
    model: Model, timer: Timer, where: str, args: argparse.Namespace, feeds: Feeds, path: str | None
) -> None:
    """The inputs that it makes up are added to `feeds`, which the timer holds too."""
    say: Callable[..., None] = (lambda *_, **__: None) if args.json else print
    made_up = complete_feeds(model.inputs, feeds, args.input_shapes or {}, args.fill_mode)
    if made_up:
        say(f"Inputs made up ({args.fill_mode}): {', '.join(repr(spec.name) for spec in made_up)}")
    if chosen := [f"{spec.name}:{list(feeds[spec.name].shape)}" for spec in made_up if spec.symbolic_dims]:
        say(f'Their open sizes are as for --input-shapes "{printable(" ".join(chosen))}"')
    by_name = model.run(feeds)
    arrays = [by_name[spec.name] for spec in model.outputs]
    if path:
        write_outputs(path, arrays)
    outputs = [replace(spec, shape=array.shape) for spec, array in zip(model.outputs, arrays)]
    for number, spec in enumerate(outputs):
        say(f"output_{number} is {spec.name!r}: {spec.dtype}{list(spec.shape)}")
    result: dict[str, object] = {"outputs": tensors_json(outputs), "made_up": [x.name for x in made_up]}
    if args.print_top:
        values = arrays[0].ravel().astype(np.float64)
        top = [(int(at), float(values[at])) for at in np.argsort(-values, kind="stable")[: args.print_top]]
        say(f"{'index':>8}  value", *(f"{at:8}  {value:.6g}" for at, value in top), sep="\n")
        result["top"] = [{"index": at, "value": value} for at, value in top]
    if args.print_time or args.repeat:
        times = timer(args.repeat or _DEFAULT_REPEATS)
        figures = {"mean": np.mean(times), "median": np.median(times), "max": max(times), "min": min(times)}
        figures["std"] = np.std(times)
        say(f"Time of {len(times)} runs on {where}:")
        say("".join(f"{name + ' (ms)':>13}" for name in figures))
        say("".join(f"{value:13.4f}" for value in figures.values()))
        result["time"] = {**{f"{name}_ms": value for name, value in figures.items()}, "runs_ms": times}
    if args.profile:
        from tilewright.cli.profile import profile_json, profile_lines  # its roofline needs the compiler

        kernels = profile(model, feeds, runs := args.repeat or _DEFAULT_REPEATS)
        if args.json:
            result["profile"] = profile_json(model, kernels)
        else:
            print(*profile_lines(model, kernels, runs), sep="\n")
    if args.json:
        print_json(result)


def _compile(args: argparse.Namespace, target: "Target", feeds: Feeds) -> Program | GpuProgram:
    """Inputs that must be constants are taken out of `feeds` and of the flags."""
    # Imported only now, so that running a .tw file never waits for the compiler or for ONNX.
    from tilewright.cli.options import options_of
    from tilewright.driver import compile_program
    from tilewright.target import parse_target

    device = parse_target(target, args.threads)
    shapes = {name: array.shape for name, array in feeds.items()} | (args.input_shapes or {})
    values = {**(args.input_values or {})}
    while True:
        try:
            options = replace(options_of(args), input_shapes=shapes, input_values=values)
            program = compile_program(onnx_model(args), device, options)
            args.input_shapes = {name: x for name, x in shapes.items() if name not in values}
            return program
        except OpenInputsError as needed:
            if not needed.values or not feeds.keys() >= {*needed.values}:
                raise
            values |= {name: feeds.pop(name) for name in needed.values}


def _on_device(
    program: Program | GpuProgram, device: tuple[str | None, int | None] | None
) -> Program | GpuProgram:
    kind, index = device or (None, None)
    built_for = program.kind if isinstance(program, GpuProgram) else "cpu"
    if kind not in (None, built_for) or (index and built_for == "cpu"):
        raise InputError(
            f"the model is compiled for {built_for}, and --device cannot change that. Use --target."
        )
    return (
        replace(program, device=index) if isinstance(program, GpuProgram) and index is not None else program
    )


def run_milliseconds(model: Model, feeds: Mapping[str, NDArray[Any]]) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return (time.perf_counter() - start) * 1e3
