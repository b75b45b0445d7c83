"""What a tuner calls after each trial, with itself and lists of inputs and results."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright import InputError
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.native import append_records


@dataclass(frozen=True)
class Log:
    path: str | os.PathLike[str]

    def __call__(self, tuner: Any, inputs: object, results: object) -> None:
        append_records(self.path, [tuner.latest])


def log_to_file(file_out: str | os.PathLike[str], protocol: str = "json") -> Log:
    if protocol != "json" or not isinstance(file_out, str | os.PathLike):
        raise InputError("log_to_file takes a path, and writes JSON to it.")
    return Log(file_out)


def progress_bar(total: int, prefix: str = "", si_prefix: str = "G") -> Callable[..., None]:
    scale = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}[si_prefix]

    def show(tuner: Any, inputs: object, results: object) -> None:
        line = (
            f"{prefix}trial {tuner.trials} of {total}, best {tuner.best_flops / scale:.2f} {si_prefix}FLOP/s"
        )
        print(f"\r{line}", end="\n" if tuner.trials == total else "", flush=True)

    return show


__getattr__ = lacking(__name__, "Write a callback of your own: f(tuner, inputs, results).")
