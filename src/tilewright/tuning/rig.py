"""Where programs are run and timed: on this machine, or on others."""

import functools
from typing import Any, Protocol

from tilewright.runtime.host import check_host
from tilewright.target import Device, Gpu
from tilewright.target.parse_gpu import check_present
from tilewright.tuning.child import Child, TrialFailure
from tilewright.tuning.jobs import Job

__all__ = ["Job", "LocalRig", "Rig", "TrialFailure", "check_measurable"]


class Rig(Protocol):
    """Devices that are alike."""

    @property
    def device(self) -> Device: ...

    @property
    def slots(self) -> int:
        """How many jobs can run at once, each on a device of its own."""

    @property
    def remote(self) -> bool:
        """Whether this machine may be busy while a job is timed."""

    def measure(self, job: Job) -> Any:
        """The job's answer. Safe from several threads. Raises TrialFailure if the job is at fault."""

    def close(self) -> None:
        """Calls of `measure` that are still waiting then raise."""


class LocalRig:
    slots, remote = 1, False

    def __init__(self, device: Device) -> None:
        check_measurable(device)
        self.device, self._child = device, Child(Job.__module__)

    def measure(self, job: Job) -> Any:
        ordinal = self.device.index if isinstance(self.device, Gpu) else 0
        return self._child.ask(functools.partial(job.perform, ordinal), job.patience)

    def close(self) -> None:
        self._child.close()


def check_measurable(target: Device) -> None:
    """Raise unless this machine can run what is built for the target."""
    if isinstance(target, Gpu):
        check_present(target)
    else:
        check_host(target.triple, target.required_features)
