"""A connection to a scheduler, which calls its workers' methods and notices when they are lost."""

import asyncio
import errno
import socket
import ssl
import threading
import time
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from tilewright.cluster.security import Folder, scheduler_address, security_of
from tilewright.cluster.worker import invoke
from tilewright.errors import TuningError

T = TypeVar("T")

_CONNECTING, _CLOSING = 15.0, 2.0  # seconds
_TIMEOUT = 30.0  # seconds, after which a scheduler is taken to be gone
_CHECK_INTERVAL = 1.0  # seconds between checks that a busy worker is still there


class WorkerLost(Exception):
    """A worker has gone, or cannot be reached. That says nothing about what it was asked."""


class Client:
    """Its coroutines run on a thread of its own. Any other thread hands them to `wait`."""

    def __init__(self, scheduler: str, certificates: Folder | None) -> None:
        self.address = scheduler_address(scheduler, tls=certificates is not None)
        security = security_of("client", certificates)
        from distributed.versions import VersionMismatchWarning

        self._dask: Any = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tilewright-client", daemon=True)
        self._thread.start()
        try:
            with warnings.catch_warnings():  # its table lists packages that play no part, such as pandas
                warnings.simplefilter("ignore", VersionMismatchWarning)
                self.wait(self._open(security))
        except BaseException:
            self.close()
            raise

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed() or not self._thread.is_alive():  # a fork leaves the thread behind
            work.close()
            raise TuningError(f"the connection to {self.address} is closed in this process. Connect again.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def workers(self) -> dict[str, Any]:
        """What the scheduler knows of each, by address."""
        try:
            answer = await asyncio.wait_for(self._dask.scheduler.identity(n_workers=-1), _TIMEOUT)
        except (OSError, RuntimeError, AttributeError) as error:  # a client that gives up drops `scheduler`
            raise TuningError(
                f"the scheduler at {self.address} has gone. Start it again, and then its workers."
            ) from error
        return dict(answer["workers"])

    async def call(self, worker: str, method: str, *args: object) -> Any:
        """It goes straight to that worker. One of Dask's tasks would wait for ever if the worker left."""

        async def ask() -> Any:
            return (await self._dask.run(invoke, method, *args, workers=[worker]))[worker]

        asking = asyncio.create_task(ask())
        try:
            while not (await asyncio.wait([asking], timeout=_CHECK_INTERVAL))[0]:
                if worker not in await self.workers() and not asking.done():
                    raise WorkerLost
            if isinstance(error := asking.exception(), OSError | RuntimeError | AttributeError):
                await self.workers()  # which raises if it is the scheduler that has gone
                if isinstance(error, OSError):
                    raise WorkerLost from error
            return asking.result()
        finally:
            asking.cancel()

    def close(self) -> None:
        if self._loop.is_closed() or not self._thread.is_alive():
            return
        if threading.current_thread() is self._thread:  # the collector may run on any thread
            threading.Thread(target=self.close, daemon=True).start()
            return
        self.wait(self._shut())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _open(self, security: Any) -> None:
        import distributed

        await reach(self.address, security.get_connection_args("client"))
        self._dask = distributed.Client(
            self.address,
            security=security,
            asynchronous=True,
            timeout=_CONNECTING,
            set_as_default=False,
            direct_to_workers=False,
        )
        try:
            await self._dask
        except (OSError, ImportError) as error:
            raise TuningError(f"the scheduler at {self.address} turned us away: {error}") from error

    async def _shut(self) -> None:
        self._loop.set_exception_handler(lambda *_: None)  # of Dask's timers, which nobody will now await
        if self._dask is not None:
            with suppress(OSError):
                await asyncio.wait_for(self._dask.close(), _CLOSING)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_CLOSING)


async def reach(address: str, arguments: dict[str, Any], starting: float = 0) -> None:
    """Raise, with the likely cause, unless a scheduler answers. It has `starting` seconds to listen."""
    from distributed.comm import connect
    from distributed.comm.registry import get_backend

    async def kind() -> object:
        scheme, _, place = address.partition("://")
        probe = await get_backend(scheme).get_connector().connect(place, **arguments)  # which does not retry
        try:
            if scheme == "tls":  # a refusal of our certificate shows only on the first read
                await probe.read()
        finally:
            probe.abort()
        comm = await connect(address, timeout=_CONNECTING, **arguments)
        try:
            await comm.write({"op": "identity"})
            return (await comm.read())["type"]
        finally:
            comm.abort()

    deadline, found = time.monotonic() + starting, None
    while found is None:
        try:
            found = await asyncio.wait_for(kind(), _CONNECTING)
        except Exception as error:  # a server of another kind makes Dask's parser fail in any way
            if time.monotonic() >= deadline or not _among(error, ConnectionRefusedError):
                raise TuningError(_diagnosis(address, error)) from error
            await asyncio.sleep(0.2)
    if found != "Scheduler":
        raise TuningError(f"{address} is a Dask {found}. Give the address that the scheduler printed.")


def _diagnosis(address: str, error: Exception) -> str:
    if refusal := _among(error, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {address} is not accepted ({refusal.verify_message}). Every machine needs "
            "files from the same run of `tilewright certificates`, and a clock that is right."
        )
    advice = "Check the address, or start one with `tilewright scheduler`."
    if not address.startswith("tls"):
        advice += " If it has certificates, give them with --certificates FOLDER and use tls://."
    elif not (_among(error, TimeoutError) or _is_unreachable(error)):
        return f"{address} refused the connection. Check that it is a scheduler with these same certificates."
    return f"no scheduler answers at {address}. {advice}"


def _is_unreachable(error: Exception) -> bool:
    numbers = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
    return any(isinstance(x, socket.gaierror) or getattr(x, "errno", 0) in numbers for x in _causes(error))


def _among(error: Exception, kind: type[T]) -> T | None:
    return next((cause for cause in _causes(error) if isinstance(cause, kind)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = getattr(error, "real_error", None) or error.__cause__  # the first is Tornado's
