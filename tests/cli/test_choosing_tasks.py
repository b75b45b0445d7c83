"""`tilewright tune --tasks`."""

import argparse
import os

import onnx
import pytest
from host_targets import FOREIGN
from small_models import classifier

from tilewright.cli import main
from tilewright.cli.tune import task_numbers
from tilewright.select.records import read_records


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier()[0], "net.onnx")


@pytest.mark.parametrize(
    ("text", "numbers"), [("0,2-4", [0, 2, 3, 4]), (" 3 , 1 - 3", [1, 2, 3]), ("7-7", [7])]
)
def test_numbers_and_ranges_are_read_as_tvmc_reads_them(text, numbers):
    assert task_numbers(text) == numbers


@pytest.mark.parametrize("text", ["", "1,", "-1", "4-2", "1-2-3", "all", "0-99999999999", "\u0663"])
def test_anything_else_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="as in 0,2-4"):
        task_numbers(text)


def test_listing_measures_nothing_so_the_target_may_be_any(capsys):
    assert main(["tune", "net.onnx", "--tasks", "list", "--target", FOREIGN]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    operators = ["conv", "max_pool", "global_average_pool", "matmul"]
    assert [(row[0], row[4]) for row in rows] == list(zip("0123", operators))
    assert os.listdir() == ["net.onnx"]


def test_only_the_chosen_tasks_are_tuned_and_compiling_says_so(capsys):
    assert main(["tune", "net.onnx", "--tasks", "1,3", "--trials", "4"]) == 0
    assert {record.task.partition("(")[0] for record in read_records("net.jsonl")} == {"max_pool", "matmul"}
    capsys.readouterr()
    assert main(["compile", "net.onnx", "--tuning-records", "net.jsonl"]) == 0
    assert "2 of" in capsys.readouterr().out


def test_a_task_that_the_model_lacks_is_an_error(capsys):
    assert main(["tune", "net.onnx", "--tasks", "2-4"]) == 1
    assert "there is no task 4" in capsys.readouterr().err
