"""`tilewright run --profile`: where a model's time goes, and how far each kernel is from the roofline."""

from collections.abc import Iterator, Sequence

from tilewright.report.plots import counted, operation_unit
from tilewright.report.roofline import least_time, peak_operations, reading_rate
from tilewright.runtime import Model, available_threads, engine_of
from tilewright.runtime.model import KernelProfile
from tilewright.target import Cpu, parse_target


def profile_json(model: Model, kernels: Sequence[KernelProfile]) -> list[dict[str, object]]:
    bounds = _roofline(model, kernels)[2] if engine_of(model).program.kind == "cpu" else None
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
            "roofline_ms": bounds[position][0] * 1e3 if bounds else None,
        }
        for position, k in enumerate(kernels)
    ]


def profile_lines(model: Model, kernels: Sequence[KernelProfile], runs: int) -> Iterator[str]:
    if engine_of(model).program.kind != "cpu":
        yield f"Kernels, each alone by the device's clock, and by the median of {runs} runs:"
        yield from _table(kernels, "", [""] * len(kernels))
        yield f"In all {sum(k.seconds for k in kernels) * 1e3:.3f} ms."
        return
    whole, (cpu, weights, bounds) = sum(k.seconds for k in kernels), _roofline(model, kernels)
    yield f"Kernels, by the median of {runs} runs on {counted(cpu.threads, 'thread')}:"
    reached = [f"{least / k.seconds:9.0%} {limit:7}" for k, (least, limit) in zip(kernels, bounds)]
    yield from _table(kernels, f"{'of roofline':>17}", reached)
    least = sum(seconds for seconds, _ in bounds)
    yield f"In all {whole * 1e3:.3f} ms, and {least * 1e3:.3f} ms at the roofline."
    kinds = sorted({k.spec.arithmetic for k in kernels if k.operations})
    peaks = [
        f"{peak_operations(cpu, kind) / 1e9:.0f} G{operation_unit([kind])}/s in {kind}" for kind in kinds
    ]
    rate = f"{reading_rate(cpu, weights) / 1e9:.0f} GB/s over {weights / 1e6:.1f} MB of weights"
    yield f"This machine's roofline: {', '.join([*peaks, rate])}."


def _roofline(model: Model, kernels: Sequence[KernelProfile]) -> tuple[Cpu, int, list[tuple[float, str]]]:
    """This machine, the bytes of weights, and each kernel's least time with what bounds it."""
    cpu = parse_target("cpu", min(model.threads, available_threads()))
    assert isinstance(cpu, Cpu)
    weights = sum(k.weight_bytes // k.calls for k in kernels)
    return cpu, weights, [least_time(k, cpu, weights) for k in kernels]


def _table(kernels: Sequence[KernelProfile], heading: str, column: Sequence[str]) -> Iterator[str]:
    whole = sum(k.seconds for k in kernels)
    unit = f"G{operation_unit(k.spec.arithmetic for k in kernels)}/s"
    yield f"{'#':>4}{'ms':>10}{'share':>7}{unit:>9}{'GB/s':>7}{heading}  kernel"
    for k, cell in zip(kernels, column):
        flops, moved = (n / k.seconds / 1e9 for n in (k.operations, k.weight_bytes + k.other_bytes))
        rate = f"{flops:.1f}" if k.operations else "-"  # only sums of products are counted
        calls = f", {k.calls} calls" if k.calls > 1 else ""
        yield (
            f"{k.number:4}{k.seconds * 1e3:10.3f}{k.seconds / whole:7.1%}{rate:>9}{moved:7.1f}{cell}  "
            f"{' + '.join(k.spec.operators)} [{k.spec.shapes}] {k.spec.name!r}{calls}"
        )
