"""What commands print besides their results: JSON, and commands for a shell."""

import json
import math
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.runtime import TensorSpec
    from tilewright.runtime.model import AnyProgram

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
