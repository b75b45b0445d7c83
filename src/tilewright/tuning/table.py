"""List the tasks, and show tuning as it goes: a live table on a terminal, and plain lines elsewhere."""

import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tilewright.ir.expr import INTEGERS
from tilewright.select.records import Record, timing_of
from tilewright.select.task import Task
from tilewright.tuning.cost_model import flops_of, main_stage
from tilewright.tuning.search import Search

_PLAIN_INTERVAL = 5.0  # seconds between lines


def list_tasks(tasks: Sequence[Task]) -> list[str]:
    """A line for each task, after the number that `tune` selects it by."""
    total = sum(task.candidates[0].cycles * task.uses for task in tasks) or 1
    rows = (
        f"{number:3} {task.uses:5} {task.candidates[0].cycles * task.uses / total:15.0%} "
        f"{len(task.candidates):11}  {task.title}"
        for number, task in enumerate(tasks)
    )
    return ["  #  uses  estimated time  candidates  task", *rows] if tasks else ["The model has no tasks."]


class ProgressTable:
    """It draws only when it is asked to, so never during a measurement."""

    def __init__(self, searches: Sequence[Search], quiet: bool) -> None:
        self.notes: list[str] = []  # lines to end with
        self._searches, self._flops = searches, {x: flops_of(x.task) for x in searches}
        on_integers = any(read.dtype in INTEGERS for x in searches for read in main_stage(x.task).loads[:1])
        self._unit = "GOP/s" if on_integers else "GFLOP/s"
        self._start = self._last_line = time.monotonic()
        self._console = Console(stderr=True, quiet=quiet, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        if self._console.is_terminal:
            self._live.start()
        else:
            self._console.width = max(self._console.width, 120)

    def draw(self, current: Search) -> None:
        if self._live.is_started:
            table = self._table(current, max(self._console.height - 6, 1))
            self._live.update(Group(table, self._summary()), refresh=True)
        elif time.monotonic() - self._last_line >= _PLAIN_INTERVAL:
            self._last_line = time.monotonic()
            self._console.print(self._summary())

    def close(self) -> None:
        self._live.stop()
        self._console.print(self._table(None, len(self._searches)), self._summary())
        for note in filter(None, self.notes):
            self._console.print(Text(note))

    def _summary(self) -> Text:
        """Times are sums over the tasks. After pruning, or if a default failed, there is no untuned one."""
        searches, trials = self._searches, sum(len(x.trials) for x in self._searches)
        text = f"{time.monotonic() - self._start:.0f} s, {trials} {'trial' if trials == 1 else 'trials'}"
        if kinds := Counter(cause.partition(":")[0] for x in searches for cause in x.failures.elements()):
            text += f" (failed: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())})"
        timed = [x for x in searches if _now(x)]
        text += f". {len(timed)} of {len(searches)} tasks timed"
        if timed:
            untuned = [_milliseconds(x, timing_of(x.default, x.records)) for x in timed]
            before = f"{sum(untuned):.4g} ms untuned, " if all(untuned) else ""
            text += f", each alone: {before}{sum(_milliseconds(x, _now(x)) for x in timed):.4g} ms now"
        return Text(text)

    def _table(self, current: Search | None, height: int) -> Table:
        table = Table(box=None, pad_edge=False)
        table.add_column("#", justify="right")
        table.add_column("task", overflow="fold")
        for heading in ("uses", "trials", self._unit, "chosen", "algorithm"):
            table.add_column(heading, justify="right", no_wrap=True)
        first = max(0, self._searches.index(current) + 1 - height) if current else 0
        for x in self._searches[first : first + height]:
            rates = [self._rate(x, record) for record in (x.trials[-1] if x.trials else None, _now(x))]
            algorithm = x.chosen.choices.get("algorithm", "") if x.chosen else ""
            cells = [x.number, x.task.title, x.task.uses, len(x.trials), *rates, algorithm]
            table.add_row(*(Text(str(cell)) for cell in cells), style="bold" if x is current else None)
        if len(self._searches) > height:
            table.add_row("", f"... and {len(self._searches) - height} more")
        return table

    def _rate(self, search: Search, record: Record | None) -> str:
        if record and record.seconds:
            return f"{self._flops[search] / record.seconds / 1e9:.1f}"
        return record.failure.partition(":")[0] if record and record.failure else "-"


def _now(search: Search) -> Record | None:
    """The timing of what compiling takes, if the records hold one."""
    chosen = search.chosen
    return timing_of(chosen.choices, search.records) if chosen else None


def _milliseconds(search: Search, record: Record | None) -> float:
    return record.seconds * search.task.uses * 1e3 if record and record.seconds else 0
