"""The worker's side: its device, and the functions that clients call on it.

Dask passes `dask_worker` to each. Jobs and answers travel pickled, so Dask never looks inside them.
"""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from tilewright import __version__
from tilewright.cluster.device_lock import turn_on
from tilewright.cluster.matching import Demand, Offer, described, hardware_of
from tilewright.errors import Error
from tilewright.target import Device
from tilewright.tuning.rig import LocalRig

NAME = "tilewright"  # of the announcement, in what the scheduler knows of a worker

_ABANDONED = 600.0  # seconds, after which the first pieces of a job are dropped


class Station:
    """Kernels run in the rig's own process, so that none can take the worker down."""

    def __init__(self, device: Device) -> None:
        self.pieces: dict[str, tuple[float, bytearray]] = {}
        self._rig, self._thread, self._closing = LocalRig(device), ThreadPoolExecutor(1), False
        self.device, self.hardware = device, hardware_of(device)

    def announcement(self) -> dict[str, str]:
        """Plain text under names that never change, so that every release can read every other's."""
        return {
            "version": __version__,
            "distributed": version("distributed"),
            "device": described(self.device),
        }

    async def measure(self, job: bytes | bytearray) -> bytes | None:
        """None if the worker is stopping, which kills the kernel through no fault of its own."""
        if self._closing:
            return None
        answer = await asyncio.wrap_future(self._thread.submit(self._answer, job))
        return None if self._closing else answer

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown(wait=False)
        self._rig.close()

    def _answer(self, job: bytes | bytearray) -> bytes:
        try:
            with turn_on(self.device):
                return b"" if self._closing else pickle.dumps(self._rig.measure(pickle.loads(job)), 5)
        except Exception as error:  # as a value, since an OSError would look like a lost worker
            return pickle.dumps(error, 5)


def offer(demand: Demand, dask_worker: Any) -> bytes:
    """An `Offer`, or why there is none."""
    station: Station = dask_worker.station
    try:
        return pickle.dumps(Offer(demand(station.device), station.hardware), 5)
    except Error as error:
        return pickle.dumps(str(error), 5)


def receive(name: str, piece: bytes, dask_worker: Any) -> None:
    station, now = dask_worker.station, time.monotonic()
    station.pieces = {key: held for key, held in station.pieces.items() if now - held[0] < _ABANDONED}
    _, so_far = station.pieces.get(name, (now, bytearray()))
    so_far += piece
    station.pieces[name] = now, so_far


async def measure(name: str, last_piece: bytes, dask_worker: Any) -> bytes | None:
    receive(name, last_piece, dask_worker)
    station: Station = dask_worker.station
    return await station.measure(station.pieces.pop(name)[1])
