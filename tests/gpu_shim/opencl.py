"""Run OpenCL programs under Oclgrind, which reports races and stray accesses."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright.runtime.gpu.program import GpuProgram

# Oclgrind's own limits are lower than any GPU's.
_OCLGRIND = ["oclgrind", "--data-races", "--local-mem-size", "65536", "--max-wgsize", "1024"]
_OCLGRIND += ["--max-errors", "1000000"]  # the count runs on from job to job
_NEXT_JOB = "--- next job ---\n"


def oclgrind(
    jobs: Sequence[tuple[GpuProgram, Sequence[np.ndarray]]], check: bool = True
) -> list[tuple[list[np.ndarray], str]]:
    """Each job's outputs and Oclgrind's log of it, which `check` asserts to be empty."""
    with tempfile.TemporaryDirectory(prefix="tilewright-oclgrind-") as folder:
        exchange = Path(folder, "jobs")
        exchange.write_bytes(pickle.dumps(list(jobs)))
        for options in ([], ["--build-options", "-cl-opt-disable"]):
            command = [*_OCLGRIND, *options, sys.executable, "-P", __file__, exchange]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if "Undefined external function: llvm." not in done.stderr:  # one that its own optimiser made
                break
        assert done.returncode == 0, done.stderr[-4000:]
        outputs = pickle.loads(exchange.read_bytes())
    logs = [log.strip() for log in done.stderr.split(_NEXT_JOB)[1:]]
    for number, log in enumerate(logs):
        assert not (check and log), f"Oclgrind objects to job {number}:\n{log[:4000]}"
    return list(zip(outputs, logs, strict=True))


def _serve(exchange: Path) -> None:
    from tilewright.runtime.gpu.executable import GpuExecutable

    results = []
    for program, inputs in pickle.loads(exchange.read_bytes()):
        os.write(2, _NEXT_JOB.encode())
        results.append([np.empty(spec.shape, spec.dtype) for spec in program.outputs])
        GpuExecutable(program).run(inputs, results[-1])
    exchange.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
