"""What commands print besides their results: JSON, commands for a shell, and the progress of long work."""

import json
import logging
import math
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from tilewright.activity import LOG

if TYPE_CHECKING:
    from tilewright.runtime import TensorSpec
    from tilewright.runtime.model import AnyProgram

QUIET_SECONDS = 2.0  # before the first line of progress
_INTERVAL = 5.0  # before another line on the same activity
_JSON_VERSION = 1  # keys are only ever added, and docs/cli.md lists them


def print_note(text: str) -> None:
    """To standard error, so that standard output holds only the result."""
    print(text, file=sys.stderr)


def shell_word(word: str) -> str:
    """Bytes that cannot be shown, as in a path that is not UTF-8, are spelt as bash and zsh read them."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (chr(n) if 32 <= n < 127 and chr(n) not in "'\\" else f"\\x{n:02x}" for n in os.fsencode(word))
    return f"$'{''.join(spelt)}'"


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps(_finite({"version": _JSON_VERSION, **fields}), indent=1, default=int))


def tensors_json(specs: Iterable["TensorSpec"]) -> list[dict[str, object]]:
    """Without the input that counts runs, which has no name."""
    return [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in specs if x.name]


def ports_json(program: "AnyProgram") -> dict[str, object]:
    return {"inputs": tensors_json(program.inputs), "outputs": tensors_json(program.outputs)}


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print plain lines on standard error about work that turns out to be long."""
    handler, level = _ProgressLines(), LOG.level
    LOG.addHandler(handler)
    LOG.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)


class _ProgressLines(logging.Handler):
    """It has no thread of its own, so it never disturbs a measurement."""

    def __init__(self) -> None:
        super().__init__()
        self._start = self._last = monotonic()
        self._shown: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        now, (what, *_) = monotonic(), record.args or ()
        is_news = what not in self._shown or now - self._last >= _INTERVAL
        if record.levelno > logging.DEBUG or (is_news and now - self._start >= QUIET_SECONDS):
            self._last = now
            self._shown.add(what)
            print(f"{now - self._start:.0f} s: {record.getMessage()}", file=sys.stderr, flush=True)
