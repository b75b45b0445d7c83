"""Records with the optional fields, as tuning `classifier()` wrote them. Never write the file again."""

import shutil
from pathlib import Path

import pytest
from small_models import classifier

from tilewright.driver import Options, compile_program
from tilewright.target import parse_target
from tilewright.tuning.record_files import prune_file
from tilewright.tuning.records import read_records

STORED = Path(__file__).parent / "version1_features.jsonl"

pytestmark = pytest.mark.filterwarnings("error")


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
