"""Long work says what it is doing: in a log and, where someone is watching, in lines on standard error."""

import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

LOG = logging.getLogger("tilewright.activity")
QUIET_SECONDS = 2.0  # before the first line of progress
_INTERVAL = 5.0  # before another line on the same activity
T = TypeVar("T")


class _ProgressLines:
    """It has no thread of its own, so it never disturbs a measurement."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._shown = prefix, set[str]()
        self._start = self._last = monotonic()

    def show(self, what: str, detail: str, at_once: bool) -> None:
        now = monotonic()
        is_news = what not in self._shown or now - self._last >= _INTERVAL
        if at_once or (is_news and now - self._start >= QUIET_SECONDS):
            self._last = now
            self._shown.add(what)
            print(f"{self._prefix}{now - self._start:.0f} s: {what}{detail}", file=sys.stderr, flush=True)


_lines: ContextVar[_ProgressLines | None] = ContextVar("progress", default=None)


def announce(what: str, detail: str = "", silent: bool = False) -> None:
    """Work that will be `silent` until it ends is always shown, since it cannot say later that it is long."""
    LOG.log(logging.INFO if silent else logging.DEBUG, "%s%s", what, detail)
    if lines := _lines.get():
        lines.show(what, detail, silent)


def counted(items: Collection[T], what: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        announce(what, f": {number:,} of {len(items):,}")
        yield item


@contextmanager
def showing_progress(prefix: str = "") -> Iterator[None]:
    """Print plain lines on standard error about work that turns out to be long."""
    token = _lines.set(_lines.get() or _ProgressLines(prefix))
    try:
        yield
    finally:
        _lines.reset(token)


def progress_on_a_terminal() -> AbstractContextManager[None]:
    """For work inside someone else's program, whose logs and pipes must stay its own."""
    with suppress(AttributeError, ValueError):  # there may be no standard error, or a closed one
        if sys.stderr.isatty():
            return showing_progress("tilewright, ")
    return nullcontext()
