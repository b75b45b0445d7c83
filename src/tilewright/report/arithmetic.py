"""What cheaper arithmetic gains and costs a model: speed against error, on the report's own inputs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tilewright.bench.agreement import error
from tilewright.report.plots import Axis, Mark, Plot, Polyline
from tilewright.runtime import AnyProgram
from tilewright.runtime.containers import tensors_in

_ROUNDS = 7
_LEAST_ERROR = 1e-7  # float32's own, where a smaller one is drawn


@dataclass(frozen=True)
class TradeOff:
    title: str
    speedup: float  # over float32
    error: float


def trade_offs(
    exact: AnyProgram, others: Mapping[str, AnyProgram], feeds: Mapping[str, NDArray[Any]]
) -> list[TradeOff]:
    engines = [program.engine() for program in (exact, *others.values())]
    answers = [[x for result in engine.run(feeds).values() for x in tensors_in(result)] for engine in engines]
    rounds = [[min(engine.time(feeds, 2)) for engine in engines] for _ in range(_ROUNDS)]
    return [
        TradeOff(title, statistics.median(row[0] / row[n] for row in rounds), error(answers[n], answers[0]))
        for n, title in enumerate(others, 1)
    ]


def trade_off_plot(found: Sequence[TradeOff]) -> Plot | None:
    """One whose error is infinite has no place on it."""
    if not (shown := [x for x in found if math.isfinite(x.error)]):
        return None
    colours = [f"c{n % 6}" for n in range(len(shown))]
    dots = [
        Mark(100 * max(x.error, _LEAST_ERROR), x.speedup, colour, f"{x.title}: {x.error:.1e}", radius=6)
        for x, colour in zip(shown, colours)
    ]
    errors = [dot.x for dot in dots]
    across = Axis.log("Error (% of the largest output)", [min(errors) / 2, max(errors) * 2])
    up = Axis.linear("Times as fast as float32", 1.1 * max(1, *(dot.y for dot in dots)))
    line = Polyline([(across.low, 1), (across.high, 1)], "line dashed")
    legend = [*zip(colours, (x.title for x in shown)), (line.style, "float32")]
    return Plot(across, up, dots, [line], legend)
