"""`tilewright run`."""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.cli.files import is_compiled, output_path, read_arrays, write_arrays
from tilewright.cli.flags import is_remote
from tilewright.errors import InputError, OpenInputsError
from tilewright.runtime import Model, Program, TensorSpec, read_program
from tilewright.runtime.gpu import GpuProgram

if TYPE_CHECKING:
    from tilewright.target import Target

Feeds: TypeAlias = dict[str, NDArray[Any]]
Timer: TypeAlias = Callable[[int], list[float]]  # the milliseconds of so many runs

_DEFAULT_REPEATS = 10


def execute(args: argparse.Namespace) -> None:
    path = args.outputs and output_path(args.outputs, ".npz", args.model, args.inputs, args.tuning_records)
    feeds = read_arrays(args.inputs) if args.inputs else {}
    with (_on_a_worker if is_remote(args) else _here)(args, feeds) as (model, timer, where):
        _run(model, timer, where, args, feeds, path)


@contextmanager
def _here(args: argparse.Namespace, feeds: Feeds) -> Iterator[tuple[Model, Timer, str]]:
    program = _on_device(
        read_program(args.model) if is_compiled(args) else _compile(args, args.target, feeds), args.device
    )
    model = Model(program, args.threads)
    gpu = isinstance(program, GpuProgram) and f"{program.kind} device {program.device}, with the copies"
    where = gpu or f"{model.threads} threads"
    yield model, lambda runs: [run_milliseconds(model, feeds) for _ in range(runs)], where


@contextmanager
def _on_a_worker(args: argparse.Namespace, feeds: Feeds) -> Iterator[tuple[Model, Timer, str]]:
    from tilewright.cluster import connect
    from tilewright.cluster.matching import described
    from tilewright.cluster.remote_model import RemoteModel, rig_for

    if args.profile:
        raise InputError("--profile measures this machine. Leave it out, or run the command on the worker.")
    if args.device and args.device[1] is not None:
        raise InputError("each worker has its own device. Choose among them with --target, not --device.")
    if saved := is_compiled(args) and read_program(args.model):
        rig = rig_for(saved, args.scheduler, args.threads, args.certificates)
    else:
        rig = connect(args.scheduler, args.target, args.threads, args.certificates)
    with closing(rig):
        model = RemoteModel(_on_device(saved or _compile(args, rig.device, feeds), args.device), rig)
        where = f"a worker with {described(rig.device)}"
        yield model, lambda runs: [seconds * 1e3 for seconds in model.seconds(feeds, runs)], where


def _run(
    model: Model, timer: Timer, where: str, args: argparse.Namespace, feeds: Feeds, path: str | None
) -> None:
    """The inputs that it makes up are added to `feeds`, which the timer holds too."""
    rng = np.random.default_rng(0)
    for spec in model.inputs:  # an .npz file keeps only the width of a type such as bfloat16
        if spec.name in feeds and feeds[spec.name].dtype == f"V{np.dtype(spec.dtype).itemsize}":
            feeds[spec.name] = feeds[spec.name].view(spec.dtype)
    missing = [spec for spec in model.inputs if spec.name not in feeds]
    if missing and set(feeds) <= {spec.name for spec in model.inputs}:
        shapes = _made_up_shapes(model.inputs, {**(args.input_shapes or {}), **_shapes(feeds)})
        print(f"Inputs made up ({args.fill_mode}): {', '.join(repr(spec.name) for spec in missing)}")
        if chosen := [f"{spec.name}:{list(shapes[spec.name])}" for spec in missing if spec.open_sizes]:
            print(f'Their open sizes are as for --input-shapes "{" ".join(chosen)}"')
        feeds |= {spec.name: _filled(shapes[spec.name], spec.dtype, args.fill_mode, rng) for spec in missing}
    by_name = model.run(feeds)
    outputs = [by_name[spec.name] for spec in model.outputs]
    if path:
        write_arrays(path, {f"output_{number}": array for number, array in enumerate(outputs)})
    for number, (spec, array) in enumerate(zip(model.outputs, outputs)):
        print(f"output_{number} is {spec.name!r}: {spec.dtype}{list(array.shape)}")
    if args.print_top:
        _print_top(outputs[0].ravel(), args.print_top)
    if args.print_time or args.repeat:
        times = timer(args.repeat or _DEFAULT_REPEATS)
        figures = {"mean": np.mean(times), "median": np.median(times), "max": max(times), "min": min(times)}
        figures["std"] = np.std(times)
        print(f"Time of {len(times)} runs on {where}:")
        print("".join(f"{name + ' (ms)':>13}" for name in figures))
        print("".join(f"{value:13.4f}" for value in figures.values()))
    if args.profile:
        from tilewright.cli.profile import profile_lines  # its roofline needs the compiler

        print(*profile_lines(model, feeds, args.repeat or _DEFAULT_REPEATS), sep="\n")


def _compile(args: argparse.Namespace, target: "Target", feeds: Feeds) -> Program | GpuProgram:
    """Those of `feeds` that must be constants are taken out of it."""
    # Imported only now, so that running a .tw file never waits for the compiler or for ONNX.
    from tilewright.cli.options import options_of
    from tilewright.driver import compile_program
    from tilewright.target import parse_target

    device = parse_target(target, args.threads)
    shapes, values = _shapes(feeds) | (args.input_shapes or {}), {**(args.input_values or {})}
    while True:
        try:
            options = replace(options_of(args), input_shapes=shapes, input_values=values)
            return compile_program(args.model, device, options)
        except OpenInputsError as needed:
            if not needed.values or not feeds.keys() >= {*needed.values}:
                raise
            values |= {name: feeds.pop(name) for name in needed.values}


def _shapes(feeds: Mapping[str, NDArray[Any]]) -> dict[str, Sequence[int | None]]:
    return {name: array.shape for name, array in feeds.items()}


def _made_up_shapes(
    inputs: Sequence[TensorSpec], given: Mapping[str, Sequence[int | None]]
) -> dict[str, tuple[int, ...]]:
    """An open size is what it is in any shape that is given, or else 1."""
    specs = {spec.name: spec for spec in inputs}
    for name, shape in given.items():
        if name not in specs or len(shape) != len(specs[name].shape):
            known = ", ".join(map(str, inputs))
            raise InputError(f"the model has no input {name!r} of rank {len(shape)}. It takes {known}.")
    sizes = {size: n for name in given for size, n in zip(specs[name].shape, given[name]) if n is not None}
    return {x.name: x.shape_with(sizes.get(size, 1) for size in x.open_sizes) for x in inputs}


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


def _filled(shape: tuple[int, ...], dtype: str, mode: str, rng: np.random.Generator) -> NDArray[Any]:
    """Random integers are 0 or 1, which are valid as indices and as masks."""
    if mode != "random":
        return np.full(shape, mode == "ones", dtype)
    return np.asarray(rng.uniform(-1, 1, shape) if "float" in dtype else rng.integers(0, 2, shape), dtype)


def _print_top(values: NDArray[Any], count: int) -> None:
    print(f"{'index':>8}  value")
    for at in np.argsort(-values.astype(np.float64), kind="stable")[:count]:
        print(f"{at:8}  {float(values[at]):.6g}")
