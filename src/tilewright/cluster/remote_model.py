"""A compiled model that runs on a worker."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tilewright.cluster.matching import Offer, described, for_program, like_groups
from tilewright.cluster.remote_runner import RemoteRunner
from tilewright.cluster.running import Run
from tilewright.cluster.security import Folder
from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.runtime import AnyProgram, Model, allocate, read_program
from tilewright.runtime.containers import checked, user_specs
from tilewright.runtime.feeds import check_names
from tilewright.runtime.files import SourceFile, sources_at
from tilewright.runtime.host import checked_threads
from tilewright.runtime.model import Buffers, Feeds, Outputs, RunCounter, fed_inputs
from tilewright.runtime.program import ProfileHook
from tilewright.tuning.runner import TrialFailure


class RemoteEngine:
    """Nothing is loaded here, so it may be for any device. A worker is sent the program when it lacks it."""

    def __init__(
        self, program: AnyProgram, runner: RemoteRunner, sources: tuple[SourceFile, ...] = ()
    ) -> None:
        if any(spec.in_place for spec in program.inputs):
            raise UnsupportedError(
                "a language model's state cannot be kept on a worker. Run the model there."
            )
        self.program, self.sources = program, (*sources, *runner.sources)
        self.inputs, self.outputs = fed_inputs(program), user_specs(program.outputs)
        self.threads, self.where = runner.device.threads, f"a worker with {described(runner.device)}"
        self._runner, self._name, self._runs = runner, uuid.uuid4().hex, RunCounter()

    def run(self, feeds: Feeds, hook: ProfileHook | None = None, into: Buffers = None) -> Outputs:
        if hook:
            raise UnsupportedError("a model on a worker cannot be profiled from here. Profile it there.")
        return self._ask(feeds, 0)[0]

    def time(self, feeds: Feeds, runs: int) -> list[float]:
        times: list[float] = []
        while len(times) < runs:
            times += self._ask(feeds, runs - len(times))[1]
        return times

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteEngine, (self.program, self._runner, self.sources), {"_runs": self._runs}

    def __str__(self) -> str:
        return f"on {self.where}"

    def _ask(self, feeds: Feeds, timed: int) -> tuple[Outputs, list[float]]:
        check_names(feeds, self.inputs)
        arrays = {spec.name: checked(feeds.get(spec.name), spec) for spec in self.inputs}
        job = Run(self._name, None, self.threads, arrays, self._runs.take(), timed)
        measure = partial(self._runner.measure, stay=True)
        try:
            answer = measure(job) or measure(replace(job, program=self.program))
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
    return Model(
        RemoteEngine(program, runner_for(program, scheduler, threads, certificates), sources_at(path))
    )


def runner_for(
    program: AnyProgram, scheduler: str, threads: int | None, certificates: Folder | None
) -> RemoteRunner:
    threads = None if threads is None else checked_threads(threads)
    demand = partial(for_program, replace(program, constants=allocate(0)), threads)
    return RemoteRunner(scheduler, certificates, demand, "this model", _first_group)


def _first_group(offers: Mapping[str, Offer]) -> list[str]:
    return like_groups(offers)[0]
