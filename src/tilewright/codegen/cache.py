"""Compiled kernels on disk. The cache only saves time: if it is damaged or read-only, we compile."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import llvmlite

from tilewright.codegen.function import SYMBOL
from tilewright.codegen.objects import compile_object
from tilewright.errors import Error
from tilewright.runtime import write_atomically
from tilewright.target import Cpu

_RECIPE = 2  # changes whenever `objects.py` would make different code from the same text
_DIGEST_BYTES = 32


def cached_object(text: str, cpu: Cpu) -> tuple[str, bytes]:
    """A kernel's symbol, which is named after its text, and its object file."""
    symbol = entry_name(_RECIPE, llvmlite.__version__, cpu.triple, cpu.name, cpu.features, text)
    return symbol, cached(symbol, lambda: compile_object(text.replace(f"@{SYMBOL}", f"@{symbol}"), cpu))


def entry_name(*identity: object) -> str:
    """A name for everything that decides what a compiler makes."""
    return "tw_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError, RuntimeError):
        stored = (_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    image = make()
    with contextlib.suppress(OSError, RuntimeError, Error):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(_folder() / name, [_seal(name, image), image], durable=False)
    return image


def _folder() -> Path:
    """Raises RuntimeError for a user with no home."""
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright" / "kernels"


def _seal(name: str, image: bytes) -> bytes:
    return hashlib.sha256(name.encode() + image).digest()
