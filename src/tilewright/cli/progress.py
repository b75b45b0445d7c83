"""Plain lines on standard error about work that turns out to be long."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from tilewright.activity import LOG

PATIENCE = 2.0  # seconds before the first line
_INTERVAL = 5.0  # before another line on the same activity


@contextmanager
def showing_progress() -> Iterator[None]:
    handler, level = _Lines(), LOG.level
    LOG.addHandler(handler)
    LOG.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)


class _Lines(logging.Handler):
    """It has no thread of its own, so it never disturbs a measurement."""

    def __init__(self) -> None:
        super().__init__()
        self._start = self._last = monotonic()
        self._shown: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        now, (what, *_) = monotonic(), record.args or ()
        is_news = what not in self._shown or now - self._last >= _INTERVAL
        if record.levelno > logging.DEBUG or (is_news and now - self._start >= PATIENCE):
            self._last = now
            self._shown.add(what)
            print(f"{now - self._start:.0f} s: {record.getMessage()}", file=sys.stderr, flush=True)
