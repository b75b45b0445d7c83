"""Run a scheduler or a worker until it is stopped. Each listens on one port of one address, and no more."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

from tilewright.cluster.client import reach
from tilewright.cluster.security import (
    LOOPBACK,
    PORT,
    Folder,
    is_loopback,
    listening_address,
    scheduler_address,
    security_of,
)
from tilewright.cluster.worker import NAME, Worker
from tilewright.errors import InputError, TuningError
from tilewright.target import Target, parse_target

_JOINING = 10.0  # seconds, for a scheduler that was started at the same moment
_SETTINGS = {
    # Dask watches itself a hundred times a second, which would disturb the timings.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "30s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.worker-ttl": "20s",  # of silence, as when a board loses its power
    "distributed.scheduler.reuse-broadcast-comm": True,
}


class _NoWebServer:
    """Dask serves HTTP to anyone even with its dashboard off, and by default on every interface."""

    def start_http_server(self, *_: object, **__: object) -> None:
        pass


def run_scheduler(*, host: str = LOOPBACK, port: int = PORT, certificates: Folder | None = None) -> None:
    """Serve until SIGINT or SIGTERM. Any `host` but a loopback one needs `certificates`."""
    address = listening_address(host, port, tls=certificates is not None)
    security = security_of("scheduler", certificates)
    from distributed import Scheduler

    async def serve() -> None:
        scheduler = await _started(Scheduler, address, security=security)
        stopping = _on_signals(scheduler, lambda: None)
        print(f"The scheduler is at {scheduler.address}", flush=True)
        await scheduler.finished()
        await asyncio.gather(*stopping)

    _run(serve)


def run_worker(
    scheduler: str,
    *,
    target: Target = "cpu",
    threads: int | None = None,
    host: str | None = None,
    port: int = 0,
    certificates: Folder | None = None,
) -> None:
    """Offer this machine's device until SIGINT or SIGTERM. The scheduler connects back to `host`."""
    joined = scheduler_address(scheduler, tls=certificates is not None)
    if host is None and not is_loopback(joined):
        raise InputError(
            f"the scheduler at {joined} must be able to connect back to this worker. "
            "Give this machine's address on the same network with --host."
        )
    address = listening_address(LOOPBACK if host is None else host, port, tls=certificates is not None)
    security = security_of("worker", certificates)
    ours = Worker(parse_target(target, threads))
    import distributed

    async def serve() -> None:
        await reach(joined, security.get_connection_args("worker"), _JOINING)
        worker = await _started(
            distributed.Worker,
            address,
            {"tilewright": ours},
            scheduler_ip=joined,
            security=security,
            nthreads=1,
            memory_limit=0,
            death_timeout=_JOINING,
            startup_information={NAME: lambda _: ours.announcement},
        )
        stopping = _on_signals(worker, ours.close)
        print(f"The worker {worker.address} offers {ours.announcement['device']}", flush=True)
        await worker.finished()
        await asyncio.gather(*stopping)
        if not stopping:
            raise TuningError(
                f"the scheduler at {joined} has gone, or has dropped this worker for its silence. "
                "Check that it is running, and start this worker again."
            )

    try:
        _run(serve)
    finally:
        ours.close()


def _run(serve: Callable[[], Any]) -> None:
    import dask

    log = logging.getLogger("distributed")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with dask.config.set(_SETTINGS):
            asyncio.run(serve())
    finally:
        log.setLevel(level)


async def _started(
    kind: type, address: str, extras: dict[str, object] | None = None, **options: object
) -> Any:
    # Given "tcp" and not "tcp://", a worker would open a socket towards the scheduler to learn an address.
    protocol = address[: len("tcp://")]
    server = type(kind.__name__, (_NoWebServer, kind), extras or {})
    try:
        return await server(host=address, protocol=protocol, dashboard=False, **options)
    except (RuntimeError, OSError) as error:
        cause = error.__cause__ or error
        reason = getattr(cause, "strerror", None) or cause
        raise InputError(
            f"cannot start a {kind.__name__.lower()} at {address}: {reason}. "
            "Give a --host that is this machine's, and a --port that is free."
        ) from error


def _on_signals(server: Any, first: Callable[[], None]) -> list[asyncio.Task[Any]]:
    """The list gains a task when a signal closes the server."""
    stopping: list[asyncio.Task[Any]] = []

    def stop() -> None:
        first()
        stopping.append(asyncio.create_task(server.close()))

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
    return stopping
