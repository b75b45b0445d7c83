"""`tvm.contrib`, of which scripts about kernels need only a temporary directory."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from tilewright.compat.tvm.gaps import lacking, module_of, stand_in


class TempDirectory:
    """A directory that lasts as long as this object."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp()
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, _remove, self.temp_dir, os.getpid())

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)


def _remove(folder: str, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves its parent's files alone
        shutil.rmtree(folder, ignore_errors=True)


utils = module_of("contrib.utils", TempDirectory=TempDirectory, tempdir=TempDirectory)
cc = stand_in("contrib.cc", "Save a kernel with export_library, and open it with runtime.load_module.")
graph_executor = stand_in("contrib.graph_executor", "Run a model with tw.compile('model.onnx').run(inputs).")
__getattr__ = lacking(__name__, "Kernels take and fill any DLPack tensor, and call no other library.")
