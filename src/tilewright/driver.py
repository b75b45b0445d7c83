"""Whole jobs: compile a model, and tune one."""

import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from tilewright.errors import InputError, OpenInputsError, ScheduleError, UnsupportedError
from tilewright.frontend import Frontend, Shapes, Source, Values, open_model
from tilewright.graph.origins import refusal
from tilewright.graph.partition import Partition, partition
from tilewright.graph.quantised import on_integer_kernels
from tilewright.ir.stage import Tensor
from tilewright.jit import JitEngine
from tilewright.kernels import SearchSpace, kernel_task
from tilewright.link import KernelCall, link, lower_model
from tilewright.runtime import Engine, Model, Program
from tilewright.runtime.files import SourceFile, check_not_a_source, sources_at
from tilewright.runtime.gpu.program import GpuProgram
from tilewright.schedule import Schedule
from tilewright.select.coverage import coverage
from tilewright.select.decisions import decide
from tilewright.select.model_tasks import ModelTask, find_tasks
from tilewright.select.records import identity
from tilewright.select.task import ByTask, read_by_task
from tilewright.target import Cpu, Device, Target, parse_target
from tilewright.tuning.configurations import model_race
from tilewright.tuning.finals import Rematch
from tilewright.tuning.rig import LocalRig, Rig
from tilewright.tuning.session import Budget, run_tuning

if TYPE_CHECKING:
    from tilewright.cluster.remote_rig import RemoteRig

Path: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled, whatever the device. `compile` says what each means."""

    records: Path | None = None
    input_shapes: Shapes | None = None
    winograd: bool = True
    precision: str = "float32"
    input_values: Values | None = None


_DEFAULTS = Options()


@dataclass(frozen=True)
class _ReadRecords:
    """A file of records as it was, for compiling after it has changed or gone."""

    path: str
    by_task: ByTask

    def __fspath__(self) -> str:
        return self.path


@dataclass
class _FirstUse:
    """Compiles the versions of a model. It needs no file, and it can be pickled."""

    model: Frontend
    device: Device
    options: Options
    rig: "RemoteRig | None"

    def __call__(self, shapes: Shapes, values: Values) -> Engine:
        options = replace(
            self.options,
            input_shapes={**(self.options.input_shapes or {}), **shapes},
            input_values={**(self.options.input_values or {}), **values},
        )
        return _loaded(compile_program(self.model, self.device, options), self.device, self.rig)


def compile(
    model: Source,
    *,
    target: Target = "cpu",
    records: Path | None = None,
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    winograd: bool = True,
    precision: str = "float32",
    input_values: Values | None = None,
    scheduler: str | None = None,
    certificates: Path | None = None,
) -> Model:
    """Compile an ONNX model to native code.

    `records` is a file that `tune` wrote; kernels with no record get the cost model's favourite.
    `input_shapes` gives the sizes that the model leaves open. `winograd=False` keeps every convolution
    direct, which is slower but smaller.
    On a GPU, `precision="float16"` stores what convolutions and matmuls read in half precision.
    `input_values` makes inputs constants. A model that needs more of either is compiled at first use.
    With the address of a `scheduler`, the model is compiled for its workers and runs on them.
    """
    rig = _connect(scheduler, certificates, target, threads)
    device = rig.device if rig else parse_target(target, threads)
    options = Options(
        records=records,
        input_shapes=input_shapes,
        winograd=winograd,
        precision=precision,
        input_values=input_values,
    )
    opened = open_model(model)
    sources = (*opened.files, *sources_at(records))
    try:
        return Model(_loaded(compile_program(opened, device, options), device, rig, sources))
    except OpenInputsError as error:
        needed = OpenInputsError(str(error), error.values, error.shapes)  # its traceback holds the weights
    kept, (inputs, outputs) = opened.in_memory(), opened.ports()
    shapes, values = copy.deepcopy((dict(input_shapes or {}), dict(input_values or {})))
    held = None if records is None else _ReadRecords(os.fsdecode(records), read_by_task(records))
    options = replace(options, records=held, input_shapes=shapes, input_values=values)
    inputs = [port for port in inputs if port.name not in values]
    compiler = _FirstUse(kept, device, options, rig)
    return Model(
        JitEngine([x.spec for x in inputs], [x.spec for x in outputs], compiler, needed, device.threads)
    )


def tune(
    model: Source | list[Tensor] | tuple[Tensor, ...],
    *,
    records: Path,
    target: Target = "cpu",
    seconds: float | None = None,
    trials: int | None = None,
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    winograd: bool = True,
    space: SearchSpace | None = None,
    quiet: bool = False,
    precision: str = "float32",
    input_values: Values | None = None,
    tasks: Iterable[int] | None = None,
    scheduler: str | None = None,
    certificates: Path | None = None,
) -> None:
    """Measure schedules on this machine, or on a `scheduler`'s workers, appending to the file `records`.

    `model` is an ONNX model, or a kernel's list of tensors as for `build`. A kernel's schedules come from
    `space`, a function f(schedule, target, choose), or else from its structure. `tasks` picks some of a
    model's tasks, by their numbers in the table.

    It stops after `seconds` or `trials`, whichever is first, and after a minute if neither is given.
    Without `trials`, it also stops when little is left to gain.
    It carries on from what the file already holds. Progress goes to standard error unless `quiet`.
    """
    budget, is_kernel = Budget(seconds, trials), isinstance(model, list | tuple)
    if isinstance(model, Schedule):
        raise InputError("a Schedule leaves nothing to choose. Pass the tensors, as in tune([a, b, c], ...).")
    if is_kernel and precision != "float32":
        raise InputError("a kernel's types are those of its tensors. Make float16 placeholders instead.")
    if not is_kernel and space is not None:
        raise InputError("a space tunes a list of tensors, as in tune([a, b, c], space=f, records=...).")
    rig: Rig = _connect(scheduler, certificates, target, threads) or LocalRig(parse_target(target, threads))
    with closing(rig):
        device, run = rig.device, partial(run_tuning, rig=rig, chosen=tasks, quiet=quiet)
        if isinstance(model, list | tuple):
            run([kernel_task(model, device, space, input_shapes)], records, budget, finals=Rematch())
            return
        options = Options(
            input_shapes=input_shapes, winograd=winograd, precision=precision, input_values=input_values
        )
        opened = open_model(model)
        check_not_a_source(records, opened.files, "Name another file for the records.")
        parts, found = _tasks(opened, device, options)
        race = model_race(parts, found, device)
        cold = min(race.weight_bytes, 4 * device.l3) if isinstance(device, Cpu) else 0
        run(found, records, budget, finals=race, cold_bytes=cold)
    if not found:
        warnings.warn("nothing to tune: the model has no convolution, matmul or pooling", stacklevel=2)


def list_tasks(model: Source, device: Device, options: Options = _DEFAULTS) -> list[str]:
    """A line for each task, after the number that `tune` selects it by."""
    _, tasks = _tasks(model, device, options)
    total = sum(task.candidates[0].cycles * task.uses for task in tasks) or 1
    rows = (
        f"{number:3} {task.uses:5} {task.candidates[0].cycles * task.uses / total:15.0%} "
        f"{len(task.candidates):11}  {task.title}"
        for number, task in enumerate(tasks)
    )
    return ["  #  uses  estimated time  candidates  task", *rows] if tasks else ["The model has no tasks."]


def compile_program(
    model: Source, device: Device, options: Options = _DEFAULTS, report: Callable[[str], object] | None = None
) -> Program | GpuProgram:
    """As `compile`, but for any device, since nothing is loaded. `report` hears how the records applied."""
    parts, steps = lower_source(model, device, options, report)
    return link(parts.graph, steps, device)


def lower_source(
    model: Source, device: Device, options: Options = _DEFAULTS, report: Callable[[str], object] | None = None
) -> tuple[Partition, list[KernelCall]]:
    parts = _partition(model, device, options)
    records = _records(options.records)
    try:
        tasks = find_tasks(parts, device, options.winograd)
        if options.records is not None:
            summary = coverage(tasks, records, len(parts.groups))
            if tasks and not any(task.own(records) or task.recorded(records) for task in tasks):
                _warn_untuned(options.records, records, device)
            (report or logging.getLogger("tilewright").info)(summary)
        return parts, lower_model(parts, decide(tasks, {x: x.recorded(records) for x in tasks}), device)
    except ScheduleError as error:
        if not (unknown := [var for group in parts.groups for var in group.sizes]):
            raise
        raise refusal(
            parts.graph, unknown, f"a kernel needs fixed sizes on {device.device}: {error}"
        ) from None


def _loaded(
    program: Program | GpuProgram,
    device: Device,
    rig: "RemoteRig | None",
    sources: tuple[SourceFile, ...] = (),
) -> Engine:
    if rig:
        from tilewright.cluster.remote_model import RemoteEngine

        return RemoteEngine(program, rig, sources)
    return program.engine(device.threads, sources)


def _records(path: Path | None) -> ByTask:
    if isinstance(path, _ReadRecords):
        return path.by_task
    return {} if path is None else read_by_task(path)


def _connect(
    scheduler: str | None, certificates: Path | None, target: Target, threads: int | None
) -> "RemoteRig | None":
    if scheduler is None:
        if certificates is not None:
            raise InputError("certificates are for a scheduler: give its address too.")
        return None
    from tilewright.cluster.remote_rig import connect

    return connect(scheduler, target, threads, certificates)


def _tasks(model: Source, device: Device, options: Options) -> tuple[Partition, list[ModelTask]]:
    try:
        parts = _partition(model, device, options)
    except OpenInputsError as needed:
        raise needed.advising("tune") from None
    return parts, find_tasks(parts, device, options.winograd)


def _partition(model: Source, device: Device, options: Options) -> Partition:
    gpu, precision = None if isinstance(device, Cpu) else device, options.precision
    if precision not in ("float32", "float16"):
        raise InputError(f"the precision is 'float32' or 'float16', not {precision!r}.")
    if precision == "float16" and not gpu:
        raise UnsupportedError("precision='float16' is for GPUs. Leave it out, or choose a GPU target.")
    graph = open_model(model).to_graph(options.input_shapes, options.input_values)
    return partition(on_integer_kernels(graph, device), gpu, half=precision == "float16")


def _warn_untuned(path: Path, records: ByTask, device: Device) -> None:
    here = identity(device.device, device.threads)
    held = sorted({identity(x.device, x.threads) for listed in records.values() for x in listed})
    reason = (
        "this model at these shapes" if here in held or not held else f"{here}, only for {', '.join(held)}"
    )
    warnings.warn(f"no record in {os.fspath(path)!r} is for {reason}, so the model is untuned.", stacklevel=6)
