"""What is printed for programs to read: commands for a shell, and the object of `--json`.

That has a version. Keys are only ever added; `docs/cli.md` lists them.
"""

import json
import math
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.runtime import TensorSpec

_VERSION = 1


def shell_word(word: str) -> str:
    """Bytes that cannot be shown, as in a path that is not UTF-8, are spelt as bash and zsh read them."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (chr(n) if 32 <= n < 127 and chr(n) not in "'\\" else f"\\x{n:02x}" for n in os.fsencode(word))
    return f"$'{''.join(spelt)}'"


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps(_finite({"version": _VERSION, **fields}), indent=1, default=int))


def tensors_json(specs: Iterable["TensorSpec"]) -> list[dict[str, object]]:
    """Without the input that counts runs, which has no name."""
    return [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in specs if x.name]


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
