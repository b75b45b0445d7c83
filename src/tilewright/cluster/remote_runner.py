"""The tuner's side: hand each job to an idle worker, and to another if that one is lost."""

import asyncio
import os
import pickle
import uuid
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from functools import partial
from importlib.metadata import version
from typing import Any

from tilewright import __version__
from tilewright.cluster.client import Client, WorkerLost
from tilewright.cluster.matching import Demand, Offer, for_target, likeness, the_one_group
from tilewright.cluster.security import Folder, certificate_files
from tilewright.cluster.worker import NAME
from tilewright.errors import Error, TargetError, TuningError, warn
from tilewright.runtime.files import sources_at
from tilewright.runtime.host import checked_threads
from tilewright.target import Device, Target
from tilewright.tuning.timing import Job

_PIECE = 32 << 20  # bytes of a job in one message, of which a scheduler holds several copies
_REPLY = 10.0  # seconds for a worker to say what it offers
_MOST_LOSSES = 3  # of one address, which a worker with a fixed port keeps when it is started again


class RemoteRunner:
    """`choose` takes the workers to use, from those that can meet the demand."""

    remote = True

    def __init__(
        self,
        scheduler: str,
        certificates: Folder | None,
        demand: Demand,
        wanted: str,
        choose: Callable[[Mapping[str, Offer]], list[str]],
    ) -> None:
        self._client, self._demand = Client(scheduler, certificates), demand
        weakref.finalize(self, self._client.close)
        self.sources = sources_at(*certificate_files(certificates))
        self._arguments = scheduler, certificates and os.path.abspath(certificates), demand, wanted, choose
        try:
            announced = self._client.wait(self._announcements())
            answers = self._client.wait(self._survey(announced))
            if not (offers := {worker: x for worker, x in answers.items() if isinstance(x, Offer)}):
                raise TargetError(_none_serves(self._client.address, wanted, announced, answers))
            self._idle = choose(offers)
            _warn_of_versions(announced, self._idle)
        except BaseException:
            self.close()
            raise
        self._offer = offers[self._idle[0]]
        self.device: Device = self._offer.device
        self.slots, self._busy = len(self._idle), 0
        self._lost: list[str] = []
        self._change = asyncio.Condition()

    def measure(self, job: Job, stay: bool = False) -> Any:
        """Workers are used in rotation, unless the next job should `stay` with this one's."""
        try:
            worker, pickled = self._client.wait(self._dispatch(pickle.dumps(job, 5), stay))
        except CancelledError:
            raise TuningError(f"the connection to {self._client.address} was closed.") from None
        if isinstance(answer := pickle.loads(pickled), Error):
            raise type(answer)(f"on the worker {worker}: {answer}")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._client.close()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy makes a connection of its own."""
        return RemoteRunner, self._arguments

    async def _dispatch(self, job: bytes, stay: bool) -> tuple[str, bytes]:
        while True:
            worker, is_lost = await self._take(), False
            try:
                return worker, await self._send(worker, job)
            except WorkerLost:
                is_lost = True
            finally:
                if is_lost:
                    self._lost.append(worker)
                else:
                    self._idle.insert(0 if stay else len(self._idle), worker)
                self._busy -= 1
                async with self._change:
                    self._change.notify_all()
            warn(f"lost the worker {worker}. Its work moves to another.")

    async def _take(self) -> str:
        async with self._change:
            await self._change.wait_for(lambda: self._idle or not self._busy)
            if not self._idle:  # all are lost, but some may have been started again
                known = await self._announcements()
                found = {worker: x for worker, x in known.items() if self._lost.count(worker) < _MOST_LOSSES}
                self._idle += [
                    worker
                    for worker, offer in (await self._survey(found)).items()
                    if isinstance(offer, Offer) and likeness(offer) == likeness(self._offer)
                ]
            if not self._idle:
                raise TuningError(
                    f"every worker with {self.device.device} has left {self._client.address}. "
                    "Start one with `tilewright worker`, and run the same command again."
                )
            self._busy += 1
            return self._idle.pop(0)

    async def _send(self, worker: str, job: bytes) -> bytes:
        name, (*starts, last) = uuid.uuid4().hex, range(0, len(job), _PIECE)
        for start in starts:
            await self._client.call(worker, "receive", name, job[start : start + _PIECE])
        if (answer := await self._client.call(worker, "measure", name, job[last:])) is None:
            raise WorkerLost
        return bytes(answer)

    async def _announcements(self) -> dict[str, Any]:
        return {worker: known.get(NAME) for worker, known in (await self._client.workers()).items()}

    async def _survey(self, announced: Mapping[str, Any]) -> dict[str, Offer | str]:
        """Each worker's offer, or why it has none."""

        async def ask(worker: str) -> Offer | str:
            if not announced[worker]:
                return "`tilewright worker` did not start it."
            if (theirs := announced[worker]["version"]) != __version__:
                return f"it has Tilewright {theirs}, and this is {__version__}. Install the same on both."
            try:
                answer = await asyncio.wait_for(self._client.call(worker, "offer", self._demand), _REPLY)
            except (WorkerLost, TimeoutError):
                return "the scheduler cannot connect to it. Check the worker's --host and --port."
            found: Offer | str = pickle.loads(answer)
            return found

        return dict(zip(announced, await asyncio.gather(*map(ask, announced))))


def connect(
    scheduler: str, target: Target = "cpu", threads: int | None = None, certificates: Folder | None = None
) -> RemoteRunner:
    """A runner on the like workers that serve the target. Its `device` is what to compile for."""
    demand = partial(for_target, target, None if threads is None else checked_threads(threads))
    wanted = f"the target {getattr(target, 'device', target)!r}"
    return RemoteRunner(scheduler, certificates, demand, wanted, the_one_group)


def _none_serves(address: str, wanted: str, announced: Mapping[str, Any], whys: Mapping[str, object]) -> str:
    advice = f"Start one with `tilewright worker --scheduler {address} --target ...`"
    if not announced:
        return f"the scheduler at {address} has no workers. {advice}."
    lines = (f"  {w} ({x['device'] if x else 'no device'}): {whys[w]}" for w, x in sorted(announced.items()))
    return "\n".join([f"no worker at {address} serves {wanted}. {advice}, or choose from:", *lines])


def _warn_of_versions(announced: Mapping[str, Any], used: list[str]) -> None:
    for worker, theirs in announced.items():
        if theirs and theirs["version"] != __version__:
            text = f"left out {worker}: it has Tilewright {theirs['version']}, and this is {__version__}."
        elif worker in used and theirs["distributed"] != (ours := version("distributed")):
            text = f"{worker} has Dask's distributed {theirs['distributed']}, and this machine has {ours}."
        else:
            continue
        warn(f"{text} Install the same on both.")
