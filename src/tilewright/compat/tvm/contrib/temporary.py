"""A directory that lasts as long as its object."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class TempDirectory:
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


tempdir = TempDirectory
