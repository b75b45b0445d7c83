"""Real schedulers and workers, each a process that can reach nothing but loopback."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent


class Servers:
    def __init__(self, folder):
        self.folder, self._started = folder, []

    def start(self, command, **variables):
        """Its output has its errors too. The turns that it takes are not shared with other tests."""
        paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [sys.executable, "-m", "loopback_only", *shlex.split(command)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(self.folder), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def address(self, process):
        """Waits until it is ready."""
        said = ""
        for line in process.stdout:
            if line.startswith(("The scheduler is at", "The worker")):
                return next(word for word in line.split() if "://" in word)
            said += line
        pytest.fail(said)

    def stop(self):
        for process in reversed(self._started):
            with process:
                process.kill()


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (started := Servers(tmp_path))
    started.stop()


@pytest.fixture(scope="module")
def shared_servers(tmp_path_factory):
    yield (started := Servers(tmp_path_factory.mktemp("cluster")))
    started.stop()
