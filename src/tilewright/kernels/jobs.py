"""Choose a tensor expression's schedule, from a space and from records."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from tilewright.backends import automatic, backend_of, candidates
from tilewright.errors import InputError, ScheduleError, UnsupportedError, warn
from tilewright.ir.choose import Choose, Chooser
from tilewright.ir.index import resolve
from tilewright.ir.printer import describe_kernel, format_shape
from tilewright.ir.stage import Kernel, Tensor
from tilewright.kernels.function import Function, check_not_negative, find_sizes, given_shapes
from tilewright.kernels.tasks import KernelTask, RankedTask, TemplateTask
from tilewright.runtime.files import sources_at
from tilewright.schedule import Schedule
from tilewright.select.records import read_by_task
from tilewright.target import Device, Target, parse_target

SearchSpace: TypeAlias = Callable[[Schedule, Device, Choose], object]

_TUNED_SIZES = (128, 1024, 8192)  # for a symbolic size that the user does not name


@contextmanager
def _depth_limit() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsupportedError(
            "the kernel nests too deeply: hundreds of operations in a row, or hundreds of stages. "
            "Write long sums with te.sum, or build the kernel in parts."
        ) from None


@_depth_limit()
def build(
    kernel: Sequence[Tensor] | Schedule,
    *,
    target: Target = "cpu",
    threads: int | None = None,
    records: str | os.PathLike[str] | None = None,
    space: SearchSpace | None = None,
) -> Function:
    """Compile a schedule, or a list of placeholders and the tensors to compute from them.

    A list is scheduled by `space`, or else automatically, with the best choices in `records`.
    """
    device = parse_target(target, threads)
    if isinstance(kernel, Schedule):
        if records is not None or space is not None:
            raise InputError(
                "a Schedule leaves nothing to choose. With records or a space, pass the tensors."
            )
        return Function(kernel, device)
    task = _task(Kernel.of(kernel), device, space)
    choices = None if records is None else task.recorded(read_by_task(records))
    if records is not None and choices is None:
        warn(f"{task.no_record_in(records)} Was it tuned in another `space`?")
    s = task.schedule(choices or {}, report=True)
    backend = backend_of(device)
    if backend.avoid_spills and space is None and choices is None:
        s = backend.avoid_spills(backend.compile(s, device)).schedule
    return Function(s, device, sources_at(records))


@_depth_limit()
def kernel_task(
    tensors: Sequence[Tensor], device: Device, space: SearchSpace | None, shapes: Mapping[str, Any] | None
) -> KernelTask:
    """`shapes` gives placeholders' shapes by name, which settle the symbolic sizes to measure at."""
    kernel = Kernel.of(tensors)
    given = given_shapes(kernel.inputs, shapes, "input", "shapes")
    task = _task(kernel, device, space)
    extents = [axis.size for stage in kernel.stages for axis in (*stage.axes, *stage.reduce_axes)]
    options = [find_sizes(kernel, given, default) for default in _TUNED_SIZES]
    task.sizes = next((sizes for sizes in options if all(resolve(n, sizes) > 0 for n in extents)), options[0])
    check_not_negative(kernel, task.sizes)
    return task


def _task(kernel: Kernel, device: Device, space: SearchSpace | None) -> KernelTask:
    if space is not None and not callable(space):
        raise InputError(f"space must be a function f(schedule, target, choose), not {space!r}.")

    def make(choose: Choose) -> Schedule:
        s = Schedule(kernel)
        (space or automatic)(s, device, choose)
        return s

    title = f"{kernel.outputs[-1].name} {format_shape(kernel.outputs[-1].shape)}".strip()
    key = describe_kernel(kernel)
    if space is None:
        return RankedTask(key, make, device, title, rank=lambda: candidates(kernel, device))
    name = getattr(space, "__name__", "<lambda>")
    if name == "<lambda>":  # a space with no name goes by those of its choices
        with suppress(ScheduleError):
            make(chooser := Chooser())
        name = f"of {', '.join(chooser.taken)}"
    return TemplateTask(f"{key} in the space {name}", make, device, title)
