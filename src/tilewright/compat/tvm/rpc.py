"""`tvm.rpc`, of which there is the session that stays on this machine."""

import os
import shutil
from typing import Any

from tilewright.compat.tvm import nd, runtime
from tilewright.compat.tvm.contrib import TempDirectory
from tilewright.compat.tvm.gaps import lacking


class LocalSession:
    cpu, cuda, cl, metal, rocm, device = map(
        staticmethod, (nd.cpu, nd.cuda, nd.opencl, nd.metal, nd.rocm, nd.device)
    )

    def __init__(self) -> None:
        self._folder = TempDirectory()

    def upload(self, data: str, target: str | None = None) -> None:
        shutil.copyfile(data, self._folder.relpath(target or os.path.basename(data)))

    def load_module(self, path: str) -> Any:
        return runtime.load_module(self._folder.relpath(path))


__getattr__ = lacking(__name__, "Load an exported library on the other machine, or see docs/cluster.md.")
