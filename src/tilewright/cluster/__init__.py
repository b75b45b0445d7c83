"""Measure and run on other machines, through a Dask scheduler. `docs/cluster.md` is the manual.

In: a scheduler's address and a target. Out: a runner that hands each job to a worker with that device.
A worker is sent native code, so it imports no compiler.
"""

from tilewright.cluster.remote_model import load
from tilewright.cluster.security import make_certificates
from tilewright.cluster.servers import run_scheduler, run_worker

__all__ = ["load", "make_certificates", "run_scheduler", "run_worker"]
