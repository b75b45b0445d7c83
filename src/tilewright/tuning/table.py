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

from tilewright.tuning.progress import Progress
from tilewright.tuning.records import Record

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
        timed = [
            (p.task.uses, p.first.seconds, x.seconds) for p in tasks if p.first and (x := p.winning_trial)
        ]
        before, after = (sum(row[0] * (row[column] or 0) for row in timed) * 1e3 for column in (1, 2))
        causes = (cause for p in tasks for cause in p.failures.elements())
        kinds = Counter(cause.partition(":")[0] for cause in causes).most_common()
        failed = f" (failed: {', '.join(f'{count} {kind}' for kind, count in kinds)})" * bool(kinds)
        trials = sum(len(p.trials) for p in tasks)
        return (
            f"{time.monotonic() - start:.0f} s, {trials} trial{'s' * (trials != 1)}{failed}. "
            f"{len(timed)} of {len(tasks)} tasks timed: {before:.4g} ms untuned, {after:.4g} ms now"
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


def _table(tasks: Sequence[Progress], current: Progress | None, height: int) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("#", justify="right")
    table.add_column("task", overflow="fold")
    for heading in ("uses", "trials", "GFLOP/s", "best", "algorithm"):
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
            _rate(p, p.winning_trial),
        ]
        cells.append(p.best.choices.get("algorithm", "") if p.best else "")
        table.add_row(*(Text(str(cell)) for cell in cells), style="bold" if p is current else None)
    if len(tasks) > height:
        table.add_row("", f"... and {len(tasks) - max(height, 1)} more")
    return table


def _rate(progress: Progress, record: Record | None) -> str:
    if record and record.seconds:
        return f"{progress.task.flops / record.seconds / 1e9:.1f}"
    return record.failure.partition(":")[0] if record and record.failure else "-"
