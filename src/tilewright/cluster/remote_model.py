"""A compiled model that runs on a worker."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.cluster.certificates import Folder
from tilewright.cluster.matching import Offer, described, for_program, like_groups
from tilewright.cluster.remote_rig import RemoteRig
from tilewright.cluster.running import Outputs, Run
from tilewright.errors import Error, InputError
from tilewright.runtime import Model, Program, allocate, read_program
from tilewright.runtime.feeds import as_input, check_names
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.host import checked_threads
from tilewright.runtime.model import RunCounter
from tilewright.runtime.sources import SourceFile, sources_at
from tilewright.tuning.rig import TrialFailure


class RemoteModel(Model):
    """Nothing is loaded here, so it may be for any device. A worker is sent the program when it lacks it."""

    def __init__(
        self, program: Program | GpuProgram, rig: RemoteRig, sources: tuple[SourceFile, ...] = ()
    ) -> None:
        self._program, self._rig, self._sources = program, rig, (*sources, *rig.sources)
        self._name, self._numbers = uuid.uuid4().hex, RunCounter()

    @property
    def threads(self) -> int:
        return self._rig.device.threads

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        return self._ask(feeds, 0)[0]

    def seconds(self, feeds: Mapping[str, ArrayLike], runs: int) -> list[float]:
        """Of each run, by the worker's clock."""
        times: list[float] = []
        while len(times) < runs:
            times += self._ask(feeds, runs - len(times))[1]
        return times

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteModel, (self._program, self._rig, self._sources), {"_numbers": self._numbers}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), on a worker with {described(self._rig.device)}>"

    def _ask(self, feeds: Mapping[str, ArrayLike], timed: int) -> tuple[Outputs, list[float]]:
        check_names(feeds, self.inputs)
        arrays = {spec.name: as_input(feeds[spec.name], spec, np.dtype(spec.dtype)) for spec in self.inputs}
        job = Run(self._name, None, self.threads, arrays, self._numbers.take(), timed)
        measure = partial(self._rig.measure, stay=True)
        try:
            answer = measure(job) or measure(replace(job, program=self._program))
        except TrialFailure as failure:
            raise Error(f"the model failed on the worker ({failure}).") from None
        if isinstance(answer, str):
            raise InputError(answer)
        outputs, times = answer
        return outputs, times


def load(
    path: str | os.PathLike[str],
    scheduler: str,
    *,
    threads: int | None = None,
    certificates: Folder | None = None,
) -> Model:
    """A `.tw` file as a model that runs on the workers that can run it."""
    program = read_program(path)
    return RemoteModel(program, rig_for(program, scheduler, threads, certificates), sources_at(path))


def rig_for(
    program: Program | GpuProgram, scheduler: str, threads: int | None, certificates: Folder | None
) -> RemoteRig:
    threads = None if threads is None else checked_threads(threads)
    demand = partial(for_program, replace(program, constants=allocate(0)), threads)
    return RemoteRig(scheduler, certificates, demand, "this model", _first_group)


def _first_group(offers: Mapping[str, Offer]) -> list[str]:
    return like_groups(offers)[0]
