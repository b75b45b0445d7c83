"""Findings to HTML. The templates escape every value, and the page itself forbids scripts and fetches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from tilewright import __version__
from tilewright.errors import plural
from tilewright.graph.fusion import FusionRefusal
from tilewright.ir.choose import Chooser
from tilewright.link import CompiledKernel
from tilewright.report import charts, plots
from tilewright.report.arithmetic import trade_off_plot
from tilewright.report.findings import RUNS, Findings, KernelFacts

LISTED_BYTES = 2_000_000  # of loops and source on one page


@dataclass(frozen=True)
class Listing:
    form: str  # as `inspect --show` names it
    text: str | None  # None if the page had no room for it


def render(findings: Findings, title: str, records_name: str | None = None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tilewright.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (plural, plots.figure, plots.percent, plots.duration, plots.volume, plots.work)
    templates.filters |= {x.__name__: x for x in filters}
    kernels, program, records = findings.kernels, findings.program, findings.records or {}
    costs, curves = charts.Costs.of(kernels), charts.curves_of(findings.tasks, records)
    firsts = {k.call.kernel: k.number for k in reversed(kernels)}
    # The choices as compiled: where a recorded option is no longer offered, that is the nearest one.
    chosen = {
        task: task.nearest(Chooser(choices))
        for task in findings.tasks
        if (choices := task.recorded(records)) is not None
    }
    return templates.get_template("page.html").render(
        f=findings,
        title=title,
        records_name=records_name,
        version=__version__,
        on_cpu=program.kind == "cpu",
        runs=RUNS,
        costs=costs,
        timeline=charts.timeline(costs) if costs.total else None,
        roofline=charts.roofline_plot(costs, findings.roofline) if findings.roofline else None,
        trade_off_plot=trade_off_plot(findings.trade_offs),
        layer_counts=Counter(findings.layers.values()).most_common(),
        curves=curves,
        overall=charts.overall(curves) if curves else None,
        untuned=charts.without_curves(findings.tasks, records, curves),
        totals=charts.totals(curves),
        tunable=sum(task.uses for task in findings.tasks),
        recorded={group.output: choices for task, choices in chosen.items() for group in task.groups},
        has_paired=any("paired" in name for k in kernels for name in k.spec.operators),
        has_unknown_sizes=any("?" in k.spec.shapes for k in kernels),
        patterns=Counter(k.spec.operators for k in kernels if len(k.spec.operators) > 1).most_common(),
        refusals=_by_refusal(kernels),
        memory=charts.memory_of(findings, costs.colours),
        code_bytes=sum(map(len, program.images)),
        firsts=firsts,
        called={item for items in findings.plan.touches for item in items},
        listings=_listings(costs.costliest_first),
    )


def _by_refusal(kernels: Sequence[KernelFacts]) -> list[tuple[FusionRefusal, list[KernelFacts]]]:
    found: dict[FusionRefusal, list[KernelFacts]] = {}
    for k in kernels:
        found.setdefault(k.refusal, []).append(k)
    return sorted(found.items(), key=lambda pair: -len(pair[1]))


def _listings(kernels: Sequence[KernelFacts]) -> dict[CompiledKernel, list[Listing]]:
    """Every schedule. Then loops, and then source, for the first of `kernels` while there is room."""
    found = {k.call.kernel: list[Listing]() for k in kernels}
    for kernel, listed in found.items():
        listed.append(Listing("schedules", str(kernel.schedule)))
    room = LISTED_BYTES
    for position in (0, 1):
        for kernel, listed in found.items():
            form = kernel.code.forms[position]
            text = kernel.code.source(form)
            listed.append(Listing(form, text if len(text) <= room else None))
            room -= len(listed[-1].text or "")
    return found
