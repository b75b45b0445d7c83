"""The public jobs for a whole model: open it with a front end, then compile or tune it for a target.

The compiler is imported only where it is used, so that a model which is in the cache starts at once.
"""

import copy
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Unpack

from tilewright.activity import progress_on_a_terminal
from tilewright.errors import InputError, OpenInputsError, UnsupportedError
from tilewright.frontend import Frontend, Source, fed_ports, open_model, traced
from tilewright.jit import JitEngine
from tilewright.model_cache import cached_program, open_cached
from tilewright.options import (
    DEFAULTS,
    LOG_REPORT,
    OptionKeywords,
    Options,
    RecordsSnapshot,
    Report,
    takes_options,
)
from tilewright.runtime import AnyProgram, Engine, Model
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.files import SourceFile, check_not_a_source, sources_at
from tilewright.runtime.model import Feeds
from tilewright.select.records import Path
from tilewright.target import Device, Target, parse_target

if TYPE_CHECKING:
    from tilewright.cluster.remote_runner import RemoteRunner
    from tilewright.compiler import Compilation
    from tilewright.graph.graph import Graph
    from tilewright.graph.layers import Mixture
    from tilewright.ir.stage import Tensor
    from tilewright.kernels import SearchSpace

_FOR_SCHEDULES = 12  # the fewest seconds that are worth tuning in, after the arithmetic


@dataclass
class _FirstUse:
    """Compiles the versions of a model. It needs no file, and it can be pickled."""

    model: Frontend
    device: Device
    options: Options
    runner: "RemoteRunner | None"

    def __call__(self, shapes: Shapes, values: Values) -> Engine:
        options = replace(
            self.options,
            input_shapes={**(self.options.input_shapes or {}), **shapes},
            input_values={**(self.options.input_values or {}), **values},
        )
        return _loaded(compile_program(self.model, self.device, options), self.device, self.runner)


@takes_options
def compile(
    model: Source,
    *,
    target: Target = "cpu",
    records: Path | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    certificates: Path | None = None,
    example_inputs: object = None,
    **keywords: Unpack[OptionKeywords],
) -> Model:
    """Compile a model to native code: ONNX, a `torch.export` program, or a module with `example_inputs`.

    `records` is a file that `tune` wrote; kernels with no record get the cost model's favourite.
    `input_shapes` fixes the sizes of symbolic dimensions. `winograd=False` keeps every convolution
    direct, which is slower but smaller.
    On a CPU, `precision="int16"` rounds what layers multiply, for speed.
    On a GPU, `precision="float16"` stores what convolutions and matmuls read in half precision.
    With a `tolerance`, layers get the arithmetic that `tune` chose for it and put in the records.
    `input_values` makes inputs constants. A model that needs more of either is compiled at first use.
    With the address of a `scheduler`, the model is compiled for its workers and runs on them.
    """
    options = Options.given_to("compile", records, keywords)
    runner = _connect(scheduler, certificates, target, threads)
    device = runner.device if runner else parse_target(target, threads)
    opened = open_cached(traced(model, example_inputs, options.input_shapes))
    sources = (*opened.files, *sources_at(records))
    options = options.with_records_read()
    try:
        return Model(_loaded(compile_program(opened, device, options), device, runner, sources))
    except OpenInputsError as error:
        needed = error.saying(str(error))  # its traceback holds the weights
    kept, (inputs, outputs) = opened.in_memory(), opened.ports()
    shapes, values = copy.deepcopy((dict(options.input_shapes or {}), dict(options.input_values or {})))
    options = replace(options, input_shapes=shapes, input_values=values)
    inputs = [port for port in fed_ports(inputs, opened.defaults(), shapes) if port.name not in values]
    compiler = _FirstUse(kept, device, options, runner)
    return Model(
        JitEngine([x.spec for x in inputs], [x.spec for x in outputs], compiler, needed, device.threads)
    )


@takes_options
def tune(
    model: "Source | list[Tensor] | tuple[Tensor, ...]",
    *,
    records: Path,
    target: Target = "cpu",
    seconds: float | None = None,
    trials: int | None = None,
    threads: int | None = None,
    space: "SearchSpace | None" = None,
    quiet: bool = False,
    tasks: Iterable[int] | None = None,
    scheduler: str | None = None,
    certificates: Path | None = None,
    samples: Sequence[Feeds] | None = None,
    example_inputs: object = None,
    **keywords: Unpack[OptionKeywords],
) -> None:
    """Measure schedules on this machine, or on a `scheduler`'s workers, appending to the file `records`.

    `model` is as for `compile`, or a kernel's tensors as for `build`. A kernel's schedules come from
    `space`, a function f(schedule, target, choose), or else from its structure. `tasks` picks some of a
    model's tasks, by their numbers in the table.

    With `samples` of real inputs and a `tolerance`, it first chooses the fastest arithmetic for each layer
    that keeps the outputs that close to float32's.

    It stops after `seconds` or `trials`, whichever is first, and after a minute if neither is given.
    Without `trials`, it also stops when little is left to gain.
    It carries on from what the file already holds. Progress goes to standard error unless `quiet`.
    """
    from tilewright.kernels import kernel_task
    from tilewright.schedule import Schedule
    from tilewright.tuning.arithmetic import tune_arithmetic
    from tilewright.tuning.passes import PassesTuner
    from tilewright.tuning.runner import LocalRunner
    from tilewright.tuning.tuner import Budget, run_tuning

    options = Options.given_to("tune", None, keywords)
    model = traced(model, example_inputs, options.input_shapes)
    budget, is_kernel = Budget(seconds, trials), isinstance(model, list | tuple)
    if isinstance(model, Schedule):
        raise InputError("a Schedule leaves nothing to choose. Pass the tensors, as in tune([a, b, c], ...).")
    if is_kernel and options.precision != "float32":
        raise InputError("a kernel's types are those of its tensors. Make float16 placeholders instead.")
    if not is_kernel and space is not None:
        raise InputError("a space tunes a list of tensors, as in tune([a, b, c], space=f, records=...).")
    if samples is not None and options.tolerance is None:
        raise InputError("samples are for tuning to a tolerance. Give that too, such as 1e-2.")

    def say(text: object) -> None:
        if not quiet:
            print(text, file=sys.stderr)

    if options.tolerance is not None:
        if isinstance(model, list | tuple) or scheduler:
            raise UnsupportedError("a tolerance is for a whole model, tuned on this machine. Leave it out.")
        if tasks is not None:
            raise InputError("a tolerance changes which tasks there are, so tune all of them with it.")
        model, device = open_model(model), parse_target(target, threads)
        with _tuning(model, records, quiet):
            outcome = tune_arithmetic(model, device, options, samples, records, budget.deadline)
        say(outcome)
        if time.monotonic() > budget.deadline - _FOR_SCHEDULES:
            say("No time is left for schedules, so they stay untuned.")
            return
    runner = _connect(scheduler, certificates, target, threads) or LocalRunner(parse_target(target, threads))
    with closing(runner):
        device = runner.device
        run = partial(run_tuning, path=records, budget=budget, runner=runner, chosen=tasks, quiet=quiet)
        if isinstance(model, list | tuple):
            run([kernel_task(model, device, space, options.input_shapes)])
            return
        opened = open_model(model)
        with _tuning(opened, records, quiet):
            tuned = _tuned_arithmetic(opened, device, replace(options, records=records))
            tuner = PassesTuner(partial(_graph_of, opened, device, options), options, tuned, runner, records)
            compilation, gained = tuner.tune(budget.deadline_for_passes if tasks is None else 0)
        for line in gained:
            say(line)
        run(compilation)


@contextmanager
def _tuning(model: Frontend, records: Path, quiet: bool) -> Iterator[None]:
    """Around a step of tuning that compiles the whole model."""
    check_not_a_source(records, model.files, "Name another file for the records.")
    try:
        with nullcontext() if quiet else progress_on_a_terminal():
            yield
    except OpenInputsError as needed:
        raise needed.advising("tune") from None


def _tuned_arithmetic(model: Frontend, device: Device, options: Options) -> "Mixture | None":
    from tilewright.select.mixtures import recorded_mixture, weights_key

    if options.tolerance is None:
        return None
    if not isinstance(records := options.with_records_read().records, RecordsSnapshot):
        raise InputError(
            "a tolerance needs the records that `tune` wrote for it, with samples. Give those too."
        )
    weights = weights_key(model, device, options.input_values)
    return recorded_mixture(records.by_task, records, weights, device, options.tolerance)


def compile_program(
    model: Source, device: Device, options: Options = DEFAULTS, report: Report = LOG_REPORT
) -> AnyProgram:
    """As `compile`, but for any device, since nothing is loaded."""
    opened, options = open_cached(model), options.with_records_read()

    def make(report: Report) -> AnyProgram:
        from tilewright.compiler import compile_graph

        tuned = _tuned_arithmetic(opened, device, options)
        return compile_graph(_graph_of(opened, device, options), device, options, report, tuned)

    with progress_on_a_terminal():
        return cached_program(opened, device, options, report, make)


def compilation_of(model: Source, device: Device, options: Options = DEFAULTS) -> "Compilation":
    """The model after its graph passes, for a job that takes the other steps itself."""
    from tilewright.compiler import Compilation, run_passes

    model, options = open_model(model), options.with_records_read()
    tuned = _tuned_arithmetic(model, device, options)
    return Compilation(run_passes(_graph_of(model, device, options), device, options, tuned), device, options)


def _graph_of(model: Source, device: Device, options: Options) -> "Graph":
    from tilewright.compiler import check_precision

    check_precision(device, options.precision)  # now, even if the model will be compiled at first use
    return open_model(model).to_graph(options.input_shapes, options.input_values)


def _loaded(
    program: AnyProgram,
    device: Device,
    runner: "RemoteRunner | None",
    sources: tuple[SourceFile, ...] = (),
) -> Engine:
    if runner:
        from tilewright.cluster.remote_model import RemoteEngine

        return RemoteEngine(program, runner, sources)
    return program.engine(device.threads, sources)


def _connect(
    scheduler: str | None, certificates: Path | None, target: Target, threads: int | None
) -> "RemoteRunner | None":
    if scheduler is None:
        if certificates is not None:
            raise InputError("certificates are for a scheduler: give its address too.")
        return None
    from tilewright.cluster.remote_runner import connect

    return connect(scheduler, target, threads, certificates)
