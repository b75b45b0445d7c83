"""One timing at a time on each device, among all the workers of a machine, whoever started them."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tilewright.errors import TuningError
from tilewright.target import Device, Gpu


@contextmanager
def turn_on(device: Device) -> Iterator[None]:
    """Different GPUs work side by side, but each keeps a core busy, so the CPU is timed alone.

    So is an OpenCL device, which may be the CPU, or any of the GPUs under another number.
    """
    with ExitStack() as held:
        if isinstance(device, Gpu) and device.kind != "opencl":
            held.enter_context(_lock(f"{device.kind}{device.index}", fcntl.LOCK_EX))
            held.enter_context(_lock("machine", fcntl.LOCK_SH))
        else:
            held.enter_context(_lock("machine", fcntl.LOCK_EX))
        yield


@contextmanager
def _lock(name: str, mode: int) -> Iterator[None]:
    path, reading = (
        os.path.join(tempfile.gettempdir(), f"tilewright-{name}.lock"),
        os.O_RDONLY | os.O_NOFOLLOW,
    )
    with ExitStack() as opened:
        try:
            try:
                descriptor = os.open(path, reading | os.O_CREAT | os.O_EXCL)
                with suppress(OSError):
                    os.fchmod(descriptor, 0o444)
            except FileExistsError:  # Linux refuses O_CREAT on another user's file in /tmp
                descriptor = os.open(path, reading)
            opened.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            opened.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # or a forked child would keep it
        except OSError as error:
            raise TuningError(
                f"cannot lock {path!r}: {error.strerror}. Delete it, or set the worker's TMPDIR."
            ) from error
        yield
