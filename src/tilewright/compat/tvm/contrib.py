"""`tvm.contrib`: the graph executor, and the helpers with which scripts handle files."""

import os
import shutil
import tempfile
import urllib.request
import weakref
from collections.abc import Sequence
from pathlib import Path

from tilewright import UnsupportedError
from tilewright.compat.tvm import native
from tilewright.compat.tvm.executor import GraphModule, Library
from tilewright.compat.tvm.gaps import lacking, module_of, warn_unused
from tilewright.compat.tvm.nd import Device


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


def _create_shared(
    output: str, objects: str | Sequence[str], options: object = None, cc: object = None
) -> None:
    """What `Module.save` wrote is already whole, so this copies it."""
    warn_unused("create_shared", {"options": options, "cc": cc}, "a .tw file needs no linker.")
    paths = [objects] if isinstance(objects, str | os.PathLike) else objects
    if len(paths) != 1 or not native.is_tw_file(paths[0]):
        raise UnsupportedError(
            "create_shared takes the one file that Module.save wrote. For C, use tw.export."
        )
    native.write_atomically(output, [Path(paths[0]).read_bytes()])


def _download(url: str, path: str, overwrite: bool = False, **options: object) -> None:
    warn_unused("download", options, "it makes one attempt, and keeps a file that is there.")
    if overwrite or not os.path.exists(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url) as response:
            native.write_atomically(path, [response.read()])


def _download_testdata(
    url: str, relpath: str, module: str | Sequence[str] = (), overwrite: bool = False
) -> str:
    """Into TVM's own folder, so that what it has fetched serves here too."""
    root = os.environ.get("TEST_DATA_ROOT_PATH") or Path.home() / ".tvm_test_data"
    path = os.path.join(root, *([module] if isinstance(module, str) else module or ()), relpath)
    _download(url, path, overwrite)
    return path


def _create(graph_json_str: str, libmod: Library, device: Device) -> GraphModule:
    return GraphModule(libmod, device)


utils = module_of("contrib.utils", TempDirectory=TempDirectory, tempdir=TempDirectory)
cc = module_of(
    "contrib.cc", "tw.export builds a library for C, on any platform.", create_shared=_create_shared
)
download = module_of("contrib.download", download=_download, download_testdata=_download_testdata)
graph_executor = graph_runtime = module_of("contrib.graph_executor", GraphModule=GraphModule, create=_create)
__getattr__ = lacking(__name__, "Kernels take and fill any DLPack tensor, and call no other library.")
