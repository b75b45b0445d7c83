"""Show tuning as it goes: a live table on a terminal, and plain lines anywhere else."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tilewright.select.records import Record
from tilewright.tuning.progress import Progress

_PLAIN_INTERVAL = 5.0  # seconds between lines


@dataclass
class Display:
    draw: Callable[[Progress], None]  # it draws only when this is called, so never during a measurement
    notes: list[str]  # lines to end with


@contextmanager
def progress_table(tasks: Sequence[Progress], quiet: bool) -> Iterator[Display]:
    console, start = Console(stderr=True, quiet=quiet, highlight=False), time.monotonic()
    if not console.is_terminal:
        console.width = max(console.width, 120)
    last_line, notes = start, list[str]()

    def summary() -> str:
        causes = (cause for p in tasks for cause in p.failures.elements())
        kinds = Counter(cause.partition(":")[0] for cause in causes).most_common()
        failed = f" (failed: {', '.join(f'{count} {kind}' for kind, count in kinds)})" * bool(kinds)
        trials = sum(len(p.trials) for p in tasks)
        return (
            f"{time.monotonic() - start:.0f} s, {trials} trial{'s' * (trials != 1)}{failed}. {_times(tasks)}"
        )

    def draw(live: Live, current: Progress) -> None:
        live.update(Group(_table(tasks, current, console.height - 6), Text(summary())), refresh=True)

    def plain(_: Progress) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _PLAIN_INTERVAL:
            last_line = time.monotonic()
            console.print(summary())

    try:
        if console.is_terminal:
            with Live(console=console, auto_refresh=False, transient=True) as live:
                yield Display(partial(draw, live), notes)
        else:
            yield Display(plain, notes)
    finally:
        console.print(_table(tasks, None, len(tasks)), Text(summary()))
        for note in filter(None, notes):
            console.print(Text(note))


def _times(tasks: Sequence[Progress]) -> str:
    """The sums over the tasks. After pruning, or if a default failed, there is no untuned one."""
    before, after, count = list[float](), 0.0, 0
    for p in tasks:
        untuned, now = p.untuned_and_now
        if now and now.seconds:
            after, count = after + now.seconds * p.task.uses, count + 1
            if untuned and untuned.seconds:
                before.append(untuned.seconds * p.task.uses)
    if not count:
        return f"0 of {len(tasks)} tasks timed"
    earlier = f"{sum(before) * 1e3:.4g} ms untuned, " if len(before) == count else ""
    return f"{count} of {len(tasks)} tasks timed, each alone: {earlier}{after * 1e3:.4g} ms now"


def _table(tasks: Sequence[Progress], current: Progress | None, height: int) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("#", justify="right")
    table.add_column("task", overflow="fold")
    unit = "GOP/s" if any(p.task.is_on_integers for p in tasks) else "GFLOP/s"
    for heading in ("uses", "trials", unit, "chosen", "algorithm"):
        table.add_column(heading, justify="right", no_wrap=True)
    first = max(0, tasks.index(current) + 1 - max(height, 1)) if current else 0
    for p in tasks[first : first + max(height, 1)]:
        latest = p.trials[-1] if p.trials else None
        cells = [
            p.number,
            p.task.title,
            p.task.uses,
            len(p.trials),
            _rate(p, latest),
            _rate(p, p.untuned_and_now[1]),
        ]
        cells.append(chosen.choices.get("algorithm", "") if (chosen := p.chosen) else "")
        table.add_row(*(Text(str(cell)) for cell in cells), style="bold" if p is current else None)
    if len(tasks) > height:
        table.add_row("", f"... and {len(tasks) - max(height, 1)} more")
    return table


def _rate(progress: Progress, record: Record | None) -> str:
    if record and record.seconds:
        return f"{progress.task.flops / record.seconds / 1e9:.1f}"
    return record.failure.partition(":")[0] if record and record.failure else "-"
