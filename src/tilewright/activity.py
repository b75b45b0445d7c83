"""Long work says what it is doing, in a log that the command line shows."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

LOG = logging.getLogger("tilewright.activity")
T = TypeVar("T")


def announce(what: str, detail: str = "", silent: bool = False) -> None:
    """Work that will be `silent` until it ends is always shown, since it cannot say later that it is long."""
    LOG.log(logging.INFO if silent else logging.DEBUG, "%s%s", what, detail)


def counted(items: Collection[T], what: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        announce(what, f": {number:,} of {len(items):,}")
        yield item
