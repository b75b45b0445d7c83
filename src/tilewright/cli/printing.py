"""What `--json` prints: one object, with a version. Keys are only ever added; `docs/cli.md` lists them."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.runtime import TensorSpec

_VERSION = 1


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
