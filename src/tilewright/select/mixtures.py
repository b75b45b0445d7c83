"""Mixtures of arithmetic as tuning records. Each is tied to one model's weights, and to one kind of CPU."""

import hashlib
import os
import time
from collections.abc import Mapping

import numpy as np

from tilewright.errors import UnsupportedError, warn
from tilewright.frontend import Frontend
from tilewright.graph.layers import ARITHMETICS, Mixture
from tilewright.runtime.feeds import Values
from tilewright.select.records import ByTask, Path, Record
from tilewright.target import Device


def weights_key(model: Frontend, device: Device, values: Values | None) -> str:
    """What a mixture is tied to. The `values` of inputs that are compiled in are weights too."""
    if device.kind != "cpu":
        raise UnsupportedError("a tolerance is for CPUs. On a GPU, give precision='float16' instead.")
    if (digest := model.weights_digest()) is None:
        raise UnsupportedError("this model's weights cannot be told from others', so it takes no tolerance.")
    if not values:
        return digest
    listed = sorted((name, np.asarray(x, np.float64).tolist()) for name, x in values.items())
    return hashlib.sha256(repr((digest, listed)).encode()).hexdigest()[: len(digest)]


def mixture_record(
    weights: str,
    device: Device,
    arithmetics: Mapping[str, str],
    tolerance: float,
    error: float,
    seconds: float,
) -> Record:
    """Its choices list the keys of the layers that have each arithmetic."""
    keys = {
        name: " ".join(key for key, own in arithmetics.items() if own == name) for name in ARITHMETICS[1:]
    }
    choices = {name: listed for name, listed in keys.items() if listed}
    where = _task(weights), device.device, device.threads
    return Record(
        *where, choices, seconds, kind="mixture", time=time.time(), tolerance=tolerance, error=error
    )


def recorded_mixture(
    records: ByTask, path: Path, weights: str, device: Device, tolerance: float
) -> Mixture | None:
    """The latest of those for the nearest tolerance that is no looser, at any number of threads."""
    own = records.get(_task(weights), ())
    here = [x for x in own if x.device == device.device]
    within = [x for x in here if x.tolerance and x.tolerance <= tolerance]
    if not within:
        lacking = (
            f"a tolerance of {tolerance:g} or less" if here else device.device if own else "these weights"
        )
        warn(
            f"{os.fspath(path)!r} has no arithmetic that was tuned for {lacking}, so the model stays in "
            "float32. Tune it with samples and that tolerance."
        )
        return None
    best = max(within, key=lambda x: (x.tolerance, x.time))
    return Mixture({key: name for name, keys in best.choices.items() for key in str(keys).split()})


def _task(weights: str) -> str:
    return f"arithmetic of the weights {weights}"
