"""Stand-ins for NVIDIA's driver, HIP and Metal, which run kernels in the shim and object to any misuse.

    with fake_driver("cuda") as gpu:
        model = tw.compile(onnx_model, target="cuda")
        model.run(feeds)

Compile inside the block: that is how a fake learns the source of a cubin or an HSACO. Python processes
started inside it, such as the tuner's worker, get a fake with the same settings.
"""

import contextlib
import dataclasses
import gc
import importlib
import importlib.util
import os
import pickle
import sys
import tempfile
from pathlib import Path

import pytest

from fake_drivers.machine import DEVICES, Machine
from tilewright.runtime.gpu import driver

_START_UP = """\
import sys
sys.path.append({tests!r})
import fake_drivers
fake_drivers.install_saved({folder!r})
"""


@contextlib.contextmanager
def fake_driver(kind, *, count=1, memory=1 << 30, faulty_launch=None, **limits):
    """`count` devices, whose `Limits` are those of DEVICES but for `limits`. Yields their `Machine`.

    With `faulty_launch`, each process's launch of that number, from 0, makes an illegal access.
    """
    with tempfile.TemporaryDirectory(prefix="fake-driver-") as folder, pytest.MonkeyPatch.context() as patch:
        machine = Machine(Path(folder), [dataclasses.replace(DEVICES[kind], **limits)] * count, memory)
        machine.faulty_launch = faulty_launch
        Path(folder, "machine").write_bytes(pickle.dumps((kind, machine)))
        start_up = _START_UP.format(tests=str(Path(__file__).parents[1]), folder=folder)
        Path(folder, "sitecustomize.py").write_text(start_up)
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        patch.setenv("TILEWRIGHT_CACHE", folder)  # a kernel found in another cache would have no source
        patch.setattr(driver, "_first_users", dict(driver._first_users))
        _install(kind, machine, patch)
        yield machine
        gc.collect()
        assert not machine.misuses, machine.misuses


def install_saved(folder):
    _install(*pickle.loads(Path(folder, "machine").read_bytes()), pytest.MonkeyPatch())


def _install(kind, machine, patch):
    """Each fake gets its own copy of the runtime's module, so nothing of it ever meets a real driver."""
    spec = importlib.util.find_spec(f"tilewright.runtime.gpu.{kind}")
    module = importlib.util.module_from_spec(spec)
    importlib.import_module(f"fake_drivers.{kind}").install(machine, module)
    patch.setitem(sys.modules, spec.name, module)
    _record_sources(kind, machine, patch)


def _record_sources(kind, machine, patch):
    if kind == "metal":
        return
    compiler = importlib.import_module(f"tilewright.codegen.gpu.{'nvrtc' if kind == 'cuda' else 'hip'}")
    build = compiler.build

    def recording(text, options):
        built = build(text, options)
        machine.remember(built[0], text, arch=options[0].partition("=")[2])
        return built

    patch.setattr(compiler, "build", recording)
