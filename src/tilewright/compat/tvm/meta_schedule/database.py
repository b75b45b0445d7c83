"""A work directory's records, and the schedules that they give."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tilewright.compat.tvm import tir
from tilewright.compat.tvm.function import IRModule, PrimFunc, as_module
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.target import Spelling, Target
from tilewright.errors import TuningError, warn
from tilewright.kernels import kernel_task
from tilewright.select.records import read_by_task, read_records


class JSONDatabase:
    def __init__(self, *, work_dir: str | os.PathLike[str]) -> None:
        self.path = Path(work_dir, "records.jsonl")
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
        device, records, functions = Target(target).native, read_by_task(self.path), {}
        for name, function in as_module(mod).functions.items():
            task = kernel_task(function.tensors, device, None, None)
            if (choices := task.recorded(records)) is None:
                warn(task.no_record_in(self.path))
            functions[name] = replace(function, draft=None, tuned=task.schedule(choices or {}, report=True))
        return tir.Schedule(IRModule(functions))

    def query_ir_module(
        self, mod: PrimFunc | IRModule, target: Spelling, workload_name: str = "main"
    ) -> IRModule:
        return self.query_schedule(mod, target).mod


Database = JSONDatabase
__getattr__ = lacking(__name__, "Use JSONDatabase(work_dir=...).")
