"""Compile a model and, where this machine can run it, measure it: all that a report is drawn from."""

import time
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.bench.rounds import foreign_cpu
from tilewright.compiler import Compilation
from tilewright.driver import compilation_of
from tilewright.errors import Error, OpenInputsError
from tilewright.frontend import Frontend, Source, fed_shapes, open_model
from tilewright.frontend.samples import sample_inputs
from tilewright.graph.fusion import FusionRefusal, traits_of
from tilewright.graph.graph import Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.layouts import is_depthwise
from tilewright.graph.passes import Partition
from tilewright.ir.index import Size, Var, index, resolve, symbols
from tilewright.ir.stage import stages_behind
from tilewright.link import KernelCall
from tilewright.link.memory import MemoryPlan
from tilewright.link.op_counts import op_counts, operands_of, spec_of
from tilewright.ops.normalisation import softmax_or_zeros
from tilewright.ops.online_softmax import tiled_scores
from tilewright.options import Options, RecordsSnapshot
from tilewright.report.arithmetic import TradeOff, trade_offs
from tilewright.report.roofline import Roofline
from tilewright.runtime import Model, available_threads
from tilewright.runtime.model import AnyProgram, KernelProfile, profile
from tilewright.runtime.program import KernelSpec
from tilewright.select.model_tasks import ModelTask
from tilewright.select.records import ByTask, read_by_task
from tilewright.target import Device

RUNS = 15
_CLOCK_SLACK = 0.03  # seconds: the system counts others' time in ticks


def kind_of(group: FusionGroup, checks: Container[Value]) -> str:
    """Named after what costs the most. Views and elementwise work count only where there is nothing else."""
    if group.output in checks:
        return "check"
    if group.anchor and group.chained:
        return _chain(group, group.anchor)
    if group.anchor:
        return group.anchor.op.__name__
    traits = {node: traits_of(node) for node in group.nodes}
    if len(reducing := [node for node, x in traits.items() if x.reduces]) > 1:
        return "row reductions"
    working = [node for node, x in traits.items() if not x.moves]
    main = reducing or [node for node in working if not _is_elementwise(node)]
    names = " + ".join(sorted({node.op.__name__ for node in main}))
    return names or ("elementwise" if working else "copy")


def shapes_of(group: FusionGroup, sizes: Mapping[Var, int]) -> str:
    """A size that only a run decides is a question mark."""

    def spelt(n: Size) -> str:
        return str(resolve(n, sizes)) if all(var in sizes for var in symbols(n)) else "?"

    *operands, result = (
        "\N{MULTIPLICATION SIGN}".join(map(spelt, value.shape)) or "1"
        for value in (*operands_of(group), group.output)
    )
    return f"{', '.join(operands)} → {result}".lstrip()


def _chain(group: FusionGroup, anchor: Node) -> str:
    """Any work on rows may lie between two matmuls, and only with a softmax are they an attention."""
    between = group.nodes[group.nodes.index(anchor) : group.nodes.index(group.chained[-1])]
    has_softmax = any(node.op in (ops.softmax, softmax_or_zeros) for node in between) or (
        any(node.op is ops.exp for node in between) and any(traits_of(node).reduces for node in between[1:])
    )
    if anchor.op is tiled_scores or (anchor.op is ops.matmul and has_softmax):
        return "attention"
    return " + ".join(
        "depthwise conv" if node.op is ops.conv and is_depthwise(node) else node.op.__name__
        for node in (anchor, *group.chained)
    )


def _is_elementwise(node: Node) -> bool:
    """Whether each element comes from the same place of every input, broadcasting apart."""
    tensors, result = node.definition
    return node.op is not ops.concat and all(
        not stage.procedure and all(at in (*stage.axes, index(0)) for x in stage.loads for at in x.indices)
        for stage in stages_behind([result], tensors)
    )


@dataclass(frozen=True)
class KernelFacts:
    number: int
    call: KernelCall
    spec: KernelSpec
    kind: str
    refusal: FusionRefusal
    operations: int
    nbytes: int  # read and written
    seconds: float = 0  # in one run of the model, or 0 if it was not measured
    least: float = 0  # its seconds at the roofline, where that is known
    limit: str = ""  # what sets those


@dataclass(frozen=True)
class Findings:
    nodes: int  # in the model's own format
    device: Device
    program: AnyProgram
    kernels: Sequence[KernelFacts]
    roofline: Roofline | None
    plan: MemoryPlan
    tasks: Sequence[ModelTask]
    records: ByTask | None
    feeds: Mapping[str, NDArray[Any]]
    made_up: Sequence[str]
    sizes: Mapping[Var, int]  # what each symbolic dimension is in `feeds`
    fixed_because: str  # why dynamic shapes had to be fixed, if they did
    not_run_because: str
    layers: Mapping[int, str]  # the arithmetic of each kernel that is a layer, unless all are in float32
    trade_offs: Sequence[TradeOff]
    was_busy: bool  # whether other programs took cores that the model needed

    def at(self, n: Size) -> int:
        return _at(n, self.sizes)


def examine(
    model: Source,
    device: Device,
    options: Options,
    given: Mapping[str, NDArray[Any]],
    say: Callable[[str], object],
) -> Findings:
    """The inputs that are `given` fix their sizes, and the others are made up."""
    opened = open_model(model)
    samples = sample_inputs(opened, given, options.input_shapes, options.input_values)
    shapes = {**fed_shapes(opened.ports()[0], given), **(options.input_shapes or {})}
    options = replace(options, input_shapes=shapes)
    say("Compiling...")
    compilation, calls, fixed_because = _lowered(opened, device, options, samples, given)
    plans: list[MemoryPlan] = []
    program = compilation.link(calls, plans.append)
    feeds = {spec.name: samples[spec.name] for spec in program.inputs if spec.name in samples}
    sizes = {
        var: n
        for value in compilation.graph.inputs
        for var, n in zip(value.shape, np.shape(feeds.get(value.name, 0)))
        if isinstance(var, Var)
    }
    kernels = list(_facts(compilation.partition, calls, sizes))
    say("Measuring...")
    start, taken = time.perf_counter(), foreign_cpu()
    try:
        profiles, not_run_because = profile(Model(program.engine()), feeds, RUNS), ""
    except Error as error:
        profiles, not_run_because = [], str(error)
    others = foreign_cpu() - taken - _CLOCK_SLACK
    was_busy = others > max(available_threads() - device.threads, 0.25) * (time.perf_counter() - start)
    found, layers = list[TradeOff](), _layers(compilation.partition)
    if layers and profiles:
        say("Measuring other arithmetics...")
        found = _trade_offs(opened, compilation, program, feeds)
    roofline = Roofline.of(profiles, device.threads) if profiles and device.kind == "cpu" else None
    return Findings(
        opened.node_count(),
        device,
        program,
        _measured(kernels, profiles, roofline),
        roofline,
        plan=plans[0],
        tasks=compilation.tasks,
        records=None if options.records is None else read_by_task(options.records),
        feeds=samples,
        made_up=[name for name in feeds if name not in given],
        sizes=sizes,
        fixed_because=fixed_because,
        not_run_because=not_run_because,
        layers=layers,
        trade_offs=found,
        was_busy=was_busy and bool(profiles),
    )


def _layers(partition: Partition) -> dict[int, str]:
    return {
        number: layer.arithmetic
        for number, group in enumerate(partition.groups)
        for node in group.nodes
        if (layer := partition.layers.get(node.output))
    }


def _trade_offs(
    model: Frontend, own: Compilation, program: AnyProgram, feeds: Mapping[str, NDArray[Any]]
) -> list[TradeOff]:
    """Of this build, each precision, and each tolerance that the records were tuned to."""
    options = own.options.with_records_read()
    plain, records = replace(options, precision="float32", tolerance=None), options.records
    listed = records.by_task.values() if isinstance(records, RecordsSnapshot) else ()
    tolerances = sorted({x.tolerance for task in listed for x in task if x.tolerance})
    wanted: dict[str, Options] = {name: replace(plain, precision=name) for name in ("int16", "bfloat16")}
    wanted |= {f"tuned to {x:g}": replace(plain, tolerance=x) for x in tolerances}
    title = f"tuned to {options.tolerance:g}" if options.tolerance else options.precision
    with warnings.catch_warnings(action="ignore"):  # about what does not apply to them
        exact = compilation_of(model, own.device, plain).build()
        others = {x: compilation_of(model, own.device, wanted[x]).build() for x in wanted if x != title}
    cheaper = {
        name: other for name, other in others.items() if other.kind == "cpu" and other.precision != "float32"
    }
    return trade_offs(exact, {f"{title} (this report)": program, **cheaper}, feeds)


def _lowered(
    model: Frontend,
    device: Device,
    options: Options,
    samples: Mapping[str, NDArray[Any]],
    given: Mapping[str, NDArray[Any]],
) -> tuple[Compilation, list[KernelCall], str]:
    """Shapes that cannot stay dynamic are fixed, as at a first run. A value is fixed only if it is given."""
    because = ""
    while True:
        try:
            compilation = compilation_of(model, device, options)
            return compilation, compilation.lower(), because
        except OpenInputsError as needed:
            shapes = {
                **(options.input_shapes or {}),
                **fed_shapes(model.ports()[0], {x: samples[x] for x in needed.shapes}),
            }
            values = {**(options.input_values or {}), **{x: given[x] for x in needed.values if x in given}}
            if shapes == options.input_shapes and len(values) == len(options.input_values or {}):
                raise
            options, because = replace(options, input_shapes=shapes, input_values=values), str(needed)


def _facts(
    partition: Partition, calls: Sequence[KernelCall], sizes: Mapping[Var, int]
) -> Iterator[KernelFacts]:
    """The partition's groups are in their direct form, whose shapes are the model's own."""
    checks = {check.failed for graph in partition.graph.nested() for check in graph.checks}
    kernels = zip(calls, partition.groups, partition.refusals, strict=True)
    for number, (call, group, refusal) in enumerate(kernels):
        operations, *nbytes = (_at(n, sizes) for n in op_counts(call))
        spec = replace(spec_of(call), shapes=shapes_of(group, sizes))
        yield KernelFacts(number, call, spec, kind_of(group, checks), refusal, operations, sum(nbytes))


def _measured(
    kernels: Sequence[KernelFacts], profiles: Sequence[KernelProfile], roofline: Roofline | None
) -> list[KernelFacts]:
    found = list(kernels)
    for k in profiles:
        least, limit = roofline.least_time(k) if roofline else (0, "")
        work = k.weight_bytes + k.other_bytes
        found[k.number] = replace(
            found[k.number], operations=k.operations, nbytes=work, seconds=k.seconds, least=least, limit=limit
        )
    return found


def _at(n: Size, sizes: Mapping[Var, int]) -> int:
    return resolve(n, {var: sizes.get(var, var.typical) for var in symbols(n)})
