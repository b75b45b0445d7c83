"""A work directory's records, and the schedules that they give."""

import os
from pathlib import Path
from typing import NoReturn

from tilewright import TuningError
from tilewright.compat.tvm import tir
from tilewright.compat.tvm.contrib import TempDirectory
from tilewright.compat.tvm.function import IRModule, PrimFunc, as_module
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.history import History
from tilewright.compat.tvm.native import read_records
from tilewright.compat.tvm.target import Spelling, Target
from tilewright.compat.tvm.workload import at_its_best


class JSONDatabase(History):
    def __init__(
        self,
        path_workload: str | None = None,
        path_tuning_record: str | None = None,
        *,
        work_dir: str | os.PathLike[str] | None = None,
        allow_missing: bool = True,
        module_equality: str = "structural",
    ) -> None:
        """The records are in one file, in the folder of TVM's two, or else in a temporary one."""
        if work_dir is None:
            self._temporary = TempDirectory()
            work_dir = Path(path_tuning_record).parent if path_tuning_record else self._temporary.path
        self.path = Path(work_dir, "records.jsonl")
        self.paths = (self.path,)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("a").close()
        except OSError as error:
            raise TuningError(f"cannot keep records in {os.fspath(work_dir)!r}: {error.strerror}.") from error

    def __getattr__(self, name: str) -> NoReturn:
        absent(
            "JSONDatabase", name, "Use compile_tir, or read `.path`, which has a JSON record on each line."
        )

    def __len__(self) -> int:
        return sum(record.kind == "trial" for record in read_records(self.path))

    def query_schedule(
        self, mod: PrimFunc | IRModule, target: Spelling, workload_name: str = "main"
    ) -> tir.Schedule:
        """Where TVM gives None for want of a record, this warns and gives the automatic schedule."""
        functions, where = as_module(mod).functions, Target(target)
        return tir.Schedule(
            IRModule({name: at_its_best(f, where, self.path) for name, f in functions.items()})
        )

    def query_ir_module(
        self, mod: PrimFunc | IRModule, target: Spelling, workload_name: str = "main"
    ) -> IRModule:
        return self.query_schedule(mod, target).mod


Database = MemoryDatabase = JSONDatabase
__getattr__ = lacking(__name__, "Use JSONDatabase(work_dir=...).")
