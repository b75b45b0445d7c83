"""Whole jobs: compile a model, and tune one."""

import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from numpy.typing import ArrayLike

from tilewright.assemble import Decision, Step, link, lower_model
from tilewright.errors import InputError, OpenInputsError, ScheduleError, UnsupportedError
from tilewright.frontend import describe_model, import_model, read_model
from tilewright.frontend.input_shapes import Dims
from tilewright.frontend.origins import refusal
from tilewright.frontend.reading import Source, self_contained
from tilewright.graph.group import Group
from tilewright.graph.partition import Partition, partition
from tilewright.graph.quantised import on_integer_kernels
from tilewright.ir.choose import Chooser
from tilewright.ir.stage import Tensor
from tilewright.kernels import SearchSpace, kernel_task
from tilewright.runtime import Model, Program
from tilewright.runtime.gpu.program import GpuProgram
from tilewright.schedule import Schedule
from tilewright.spaces import pick
from tilewright.specialising import SpecialisingModel
from tilewright.target import Cpu, Device, Target, parse_target
from tilewright.tuning.model_tasks import find_tasks
from tilewright.tuning.records import identity, read_records
from tilewright.tuning.session import check_measurable, run_tuning

Path: TypeAlias = str | os.PathLike[str]
Values: TypeAlias = Mapping[str, ArrayLike]
Shapes: TypeAlias = Mapping[str, Dims]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled, whatever the device. `compile` says what each means."""

    records: Path | None = None
    input_shapes: Shapes | None = None
    winograd: bool = True
    precision: str = "float32"
    input_values: Values | None = None


_DEFAULTS = Options()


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
) -> Model:
    """Compile an ONNX model to native code.

    `records` is a file that `tune` wrote; kernels with no record get the cost model's favourite.
    `input_shapes` gives the sizes that the model leaves open. `winograd=False` keeps every convolution
    direct, which is slower but smaller, and keeps a NaN from spreading beyond its windows.
    On a GPU, `precision="float16"` stores what convolutions and matmuls read in half precision.
    `input_values` makes inputs constants. A model that needs more of either is compiled at first use.
    """
    device = parse_target(target, threads)
    options = Options(records=records, winograd=winograd, precision=precision)

    def version(source: Source, shapes: Shapes | None, values: Values | None) -> Model:
        settled = replace(options, input_shapes=shapes, input_values=values)
        return Model(compile_program(source, device, settled), device.threads)

    try:
        return version(model, input_shapes, input_values)
    except OpenInputsError as needed:
        kept = self_contained(read_model(model))
        shapes, values = dict(input_shapes or {}), dict(input_values or {})
        described = describe_model(kept)
        return SpecialisingModel(
            [port for port in described.inputs if port.name not in values],
            described.outputs,
            lambda more_shapes, more_values: version(
                kept, {**shapes, **more_shapes}, {**values, **more_values}
            ),
            needed,
            device.threads,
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
) -> None:
    """Measure schedules on this machine, appending to the file `records`.

    `model` is an ONNX model, or a kernel's list of tensors as for `build`. A kernel's schedules come from
    `space`, a function f(schedule, target, choose), or else from its structure.

    It stops after `seconds` or `trials`, whichever is first, and after a minute if neither is given.
    It carries on from what the file already holds. Progress goes to standard error unless `quiet`.
    """
    start, device = time.monotonic(), parse_target(target, threads)
    check_measurable(device)
    if isinstance(model, list | tuple):
        if precision != "float32":
            raise InputError("a kernel's types are those of its tensors. Make float16 placeholders instead.")
        run_tuning(
            [kernel_task(model, device, space, input_shapes)], records, seconds, trials, quiet, start=start
        )
        return
    if isinstance(model, Schedule):
        raise InputError("a Schedule leaves nothing to choose. Pass the tensors, as in tune([a, b, c], ...).")
    if space is not None:
        raise InputError("a space tunes a list of tensors, as in tune([a, b, c], space=f, records=...).")
    options = Options(
        input_shapes=input_shapes, winograd=winograd, precision=precision, input_values=input_values
    )
    try:
        parts = _partition(model, device, options)
    except OpenInputsError as needed:
        raise needed.advising("tune") from None
    tasks = find_tasks(parts, device, winograd)
    weights = {v: v.data.nbytes for group in parts.groups for v in group.inputs if v.data is not None}
    cold = min(sum(weights.values()), 4 * device.l3) if isinstance(device, Cpu) else 0
    run_tuning(tasks, records, seconds, trials, quiet, weight_bytes=cold, start=start)
    if not tasks:
        warnings.warn("nothing to tune: the model has no convolution, matmul or pooling", stacklevel=2)


def compile_program(model: Source, device: Device, options: Options = _DEFAULTS) -> Program | GpuProgram:
    """As `compile`, but for any device, since nothing is loaded."""
    parts, steps = lower_source(model, device, options)
    return link(parts.graph, steps, device)


def lower_source(model: Source, device: Device, options: Options = _DEFAULTS) -> tuple[Partition, list[Step]]:
    parts = _partition(model, device, options)
    try:
        return parts, lower_model(parts, _choices(parts, device, options.records, options.winograd), device)
    except ScheduleError as error:
        if not (unknown := [var for group in parts.groups for var in group.sizes]):
            raise
        raise refusal(
            parts.graph, unknown, f"a kernel needs fixed sizes on {device.device}: {error}"
        ) from None


def _partition(model: Source, device: Device, options: Options) -> Partition:
    gpu, precision = None if isinstance(device, Cpu) else device, options.precision
    if precision not in ("float32", "float16"):
        raise InputError(f"the precision is 'float32' or 'float16', not {precision!r}.")
    if precision == "float16" and not gpu:
        raise UnsupportedError("precision='float16' is for GPUs. Leave it out, or choose a GPU target.")
    return partition(
        on_integer_kernels(
            import_model(read_model(model), options.input_shapes, options.input_values), device
        ),
        options.winograd,
        gpu,
        half=precision == "float16",
    )


def _choices(parts: Partition, device: Device, path: Path | None, winograd: bool) -> dict[Group, Decision]:
    records, tasks = read_records(path) if path is not None else [], find_tasks(parts, device, winograd)
    found: dict[Group, Decision] = {}
    for task in tasks:
        chooser = Chooser(task.recorded(records) or {})
        found |= dict.fromkeys(
            task.groups, Decision(pick(task.candidates, chooser), measured=bool(chooser.wanted))
        )
        task.report_missed(chooser)
    if path is not None and tasks and not any(task.own(records) or task.recorded(records) for task in tasks):
        here = identity(device.device, device.threads)
        held = sorted({identity(record.device, record.threads) for record in records})
        reason = (
            "this model at these shapes"
            if here in held or not held
            else f"{here}, only for {', '.join(held)}"
        )
        warnings.warn(
            f"no record in {os.fspath(path)!r} is for {reason}, so the model is untuned.",
            stacklevel=6,
        )
    return found
