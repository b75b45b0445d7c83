"""Choose the next token from its logits."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError, ModelError

_PENALISED = 64  # of the latest tokens


@dataclass(frozen=True)
class Sampling:
    """The penalty comes first, then the three filters, and the temperature last, as in llama.cpp."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k)
        for name, most in {
            "temperature": math.inf,
            "top_p": 1,
            "min_p": 1,
            "repetition_penalty": math.inf,
        }.items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= most and math.isfinite(value)):
                span = "from 0 to 1" if most == 1 else "of 0 or more"
                raise InputError(f"{name} must be a number {span}, not {value!r}.")
        if not self.repetition_penalty:
            raise InputError("repetition_penalty must be above 0. For none, it is 1.")

    def choose(self, logits: NDArray[np.float32], earlier: Sequence[int], random: np.random.Generator) -> int:
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), np.unique(earlier[-_PENALISED:])
            logits[seen] *= self.repetition_penalty ** -np.sign(logits[seen])
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError("the model's logits are not finite. Its weights are damaged, or it overflows.")
        if not self.temperature:
            return best
        floor = logits[best] + math.log(self.min_p) if self.min_p else -math.inf
        tokens = np.flatnonzero(logits >= floor) if self.top_p == 1 else np.arange(len(logits))
        if 0 < self.top_k < len(tokens):
            tokens = tokens[np.argpartition(logits[tokens], -self.top_k)[-self.top_k :]]
        tokens = tokens[np.lexsort((tokens, -logits[tokens]))]
        gaps = logits[tokens].astype(np.float64) - logits[best]
        masses = np.cumsum(np.exp(gaps))
        kept = min(
            int(np.searchsorted(masses, self.top_p * masses[-1])) + 1, int((logits[tokens] >= floor).sum())
        )
        with np.errstate(over="ignore"):
            masses = np.cumsum(np.exp(gaps[:kept] / self.temperature))
        return int(tokens[np.searchsorted(masses, random.random() * masses[-1])])


def check_count(name: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")
