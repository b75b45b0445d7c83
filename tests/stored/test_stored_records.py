"""Records that an earlier release wrote must still apply. Never write these files again: add new ones.

Tuning `classifier()` wrote those with features and those with verdicts. Those of kernels hold a candidate of
each algorithm of the `TASKS`, with a nominal time. The mixture is for `two_layers()`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from compiling import tasks_of
from onnx_builder import parsed
from small_models import classifier
from stored.tuned_kernels import TASKS

from tilewright.driver import compilation_of, compile_program
from tilewright.ir.choose import Chooser
from tilewright.options import Options
from tilewright.select.records import by_task, read_by_task, read_records
from tilewright.spaces import pick
from tilewright.target import parse_target
from tilewright.tuning.record_files import prune_file

STORED = Path(__file__).parent / "version1_features.jsonl"
OF_KERNELS = by_task(read_records(STORED.with_name("version1_kernels.jsonl")))

pytestmark = pytest.mark.filterwarnings("error")


def test_a_version_3_mixture_still_names_the_layers_of_its_model():
    options = Options(records=STORED.with_name("version3.jsonl"), tolerance=1e-2)
    groups = compilation_of(two_layers(), parse_target("llvm -mcpu=haswell", 2), options).partition.groups
    products = [x.anchor for x in groups if x.anchor and "matmul" in x.anchor.op.__name__]
    assert [node.inputs[1].dtype for node in products] == ["int16", "int8"]


def two_layers():
    first, second = np.sin(np.arange(2 * 256 * 256)).round(2).astype(np.float32).reshape(2, 256, 256)
    return parsed("g (float[64, 256] x) => (y) { a = MatMul(x, v)  y = MatMul(a, w) }", v=first, w=second)


def test_the_optional_fields_are_read():
    last = read_records(STORED)[-1]
    assert (last.kind, last.time, last.features["flops"]) == ("trial", 1798227495.908, 7.742)


def test_they_all_apply_and_compile_to_the_same_code_once_pruned(tmp_path):
    (model, _), target, reports = classifier(), parse_target("llvm -mcpu=haswell", threads=2), []
    pruned = shutil.copy(STORED, tmp_path)
    assert prune_file(pruned) == (8, 4)
    whole, small = (
        compile_program(model, target, Options(records=x), reports.append) for x in (STORED, pruned)
    )
    assert whole.objects == small.objects
    assert [report.split()[0] for report in reports] == ["4", "4"]


@pytest.mark.parametrize(("name", "count"), [("version1_verdicts.jsonl", 1), ("version2.jsonl", 2)])
def test_a_verdict_applies_and_has_no_time_whole_or_pruned(tmp_path, name, count):
    whole = STORED.with_name(name)
    written = map(json.loads, whole.read_text().splitlines())
    verdicts = {line["task"]: line["choices"] for line in written if line["kind"] != "trial"}
    tasks = tasks_of(classifier()[0], parse_target("llvm -mcpu=haswell", threads=2), Options())
    prune_file(pruned := shutil.copy(whole, tmp_path))
    for path in (whole, pruned):
        bests = [task.best(read_by_task(path)) for task in tasks]
        assert {best.task: best.choices for best in bests if best.seconds is None} == verdicts
    assert len(verdicts) == count


@pytest.mark.parametrize("name", TASKS)
def test_every_kind_of_kernel_keeps_its_key_its_algorithms_and_its_choices(name):
    task = TASKS[name]()
    for record in OF_KERNELS[task.key]:
        assert task.recorded({task.key: [record]}) == record.choices
        choices = pick(task.candidates, chooser := Chooser(record.choices))
        assert not chooser.missed and record.choices.items() <= choices.items()
        assert str(task.schedule(record.choices)) != str(task.schedule(task.candidates[0].choices))
