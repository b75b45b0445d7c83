"""The worker's side: its device, and the methods that clients call on it.

Jobs and answers travel pickled, so Dask never looks inside them.
"""

import asyncio
import fcntl
import os
import pickle
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any

from tilewright import __version__
from tilewright.cluster.matching import Demand, Offer, described
from tilewright.errors import Error, TuningError
from tilewright.target import Device, parse_target
from tilewright.tuning.runner import LocalRunner
from tilewright.tuning.timing import timer_for

NAME = "tilewright"  # of the announcement, in what the scheduler knows of a worker

_ABANDONED = 600.0  # seconds, after which the first pieces of a job are dropped


class Worker:
    """Kernels run in the runner's own process, so that none can take the worker down."""

    def __init__(self, device: Device) -> None:
        self._runner, self._thread, self._closing = LocalRunner(device), ThreadPoolExecutor(1), False
        self._pieces: dict[str, tuple[float, bytearray]] = {}
        timer = timer_for(device)
        self._hardware = parse_target(f"{timer.gpu} -device-index={timer.ordinal}" if timer.gpu else "cpu", 1)
        # Plain text under names that never change, so that every release can read every other's.
        self.announcement = {
            "version": __version__,
            "distributed": version("distributed"),
            "device": described(device),
        }

    async def offer(self, demand: Demand) -> bytes:
        """An `Offer`, or why there is none."""
        try:
            return pickle.dumps(Offer(demand(self._runner.device), self._hardware), 5)
        except Error as error:
            return pickle.dumps(str(error), 5)

    async def receive(self, name: str, piece: bytes) -> None:
        now = time.monotonic()
        self._pieces = {key: held for key, held in self._pieces.items() if now - held[0] < _ABANDONED}
        _, so_far = self._pieces.get(name, (now, bytearray()))
        so_far += piece
        self._pieces[name] = now, so_far

    async def measure(self, name: str, last_piece: bytes) -> bytes | None:
        """None if the worker is stopping, which kills the kernel through no fault of its own."""
        await self.receive(name, last_piece)
        _, job = self._pieces.pop(name)
        if self._closing:
            return None
        answer = await asyncio.wrap_future(self._thread.submit(self._answer, job))
        return None if self._closing else answer

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown(wait=False)
        self._runner.close()

    def _answer(self, job: bytearray) -> bytes:
        try:
            with device_lock(self._runner.device):
                return b"" if self._closing else pickle.dumps(self._runner.measure(pickle.loads(job)), 5)
        except Exception as error:  # as a value, since an OSError would look like a lost worker
            return pickle.dumps(error, 5)


async def invoke(method: str, *args: object, dask_worker: Any) -> Any:
    """What a client has Dask run. Dask passes its own worker, which holds ours."""
    return await getattr(dask_worker.tilewright, method)(*args)


@contextmanager
def device_lock(device: Device) -> Iterator[None]:
    """One timing at a time on each device, among all the workers of a machine, whoever started them.

    Different GPUs work side by side, but each keeps a core busy, so the CPU is timed alone. So is an OpenCL
    or WebGPU device, which may be the CPU, or any of the GPUs under another number.
    """
    timer = timer_for(device)
    if timer.gpu in (None, "opencl", "webgpu"):
        with _lock("machine", fcntl.LOCK_EX):
            yield
    else:
        with _lock(f"{timer.gpu}{timer.ordinal}", fcntl.LOCK_EX), _lock("machine", fcntl.LOCK_SH):
            yield


@contextmanager
def _lock(name: str, mode: int) -> Iterator[None]:
    path = os.path.join(tempfile.gettempdir(), f"tilewright-{name}.lock")
    with ExitStack() as opened:
        try:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL)
                with suppress(OSError):
                    os.fchmod(descriptor, 0o444)
            except FileExistsError:  # Linux refuses O_CREAT on another user's file in /tmp
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
            opened.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            opened.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # or a forked child would keep it
        except OSError as error:
            raise TuningError(
                f"cannot lock {path!r}: {error.strerror}. Delete it, or set the worker's TMPDIR."
            ) from error
        yield
