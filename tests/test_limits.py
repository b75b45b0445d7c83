"""What is at a limit works, and what is past one is refused at once."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import oversized_models as models
import pytest
from onnx_builder import Builder, check_model

import tilewright as tw
from tilewright import limits
from tilewright.runtime import engine_of

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def outcomes():
    one_thread = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # each would reserve addresses
    done = subprocess.run(
        [sys.executable, models.__file__], env=os.environ | one_thread, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {name: text for name, text, _ in map(json.loads, done.stdout.splitlines())}


def test_past_each_limit_the_refusal_names_it_under_a_cap_on_memory_and_time(outcomes):
    for name, (_, cause) in models.REFUSED.items():
        assert cause in outcomes[name] and not re.match("gave|.*MemoryError", outcomes[name]), name


def test_a_huge_constant_is_left_to_the_run(outcomes):
    for name in models.LEFT_TO_THE_RUN:
        assert re.fullmatch(r"gave \d{1,3} bytes", outcomes[name]), name


def test_a_run_that_asks_for_too_much_memory_fails_alone(outcomes):
    assert "out of memory" in outcomes["a run that asks too much"]
    assert outcomes["the next run"] == "gave [0, 1, 3, 6]"


def test_what_is_left_to_the_run_has_the_right_value():
    count = limits.FOLDED_ELEMENTS + 1
    model = tw.compile(models.summed("Range", 0, count, 1))
    assert engine_of(model).program.constants.size < 1000
    assert [x.item() for x in model.run({}).values()] == [count * (count - 1) // 2]


@pytest.mark.parametrize(("operator", "depth"), [("If", limits.GRAPH_DEPTH), ("Loop", limits.LOOP_DEPTH)])
def test_the_deepest_subgraphs_work(operator, depth):
    model = tw.compile(models.nested(operator, depth).SerializeToString())
    assert model.run({"x": models.X, "yes": True})["y0"].tolist() == [2, 3]


def test_the_deepest_calls_work():
    (y,) = tw.compile(models.calling(limits.CALL_DEPTH)).run({"x0": models.X}).values()
    assert y.tolist() == [-1, -2]


def test_the_highest_rank_works():
    b, x = Builder(), np.arange(64, dtype="float32").reshape([2, 1, 1, 1] * (limits.RANK // 4))
    y = b.node("Add", b.node("Transpose", b.input(x)), x)
    check_model(b.model(y, b.node("ReduceMax", y)), b.feeds, [x.T + x, (x.T + x).max(keepdims=True)])


def test_the_page_gives_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = {name: int(n.replace(",", "")) for name, n in re.findall(r"`([A-Z_]+)` \| ([\d,]+)", page)}
    assert stated == {name: n for name, n in vars(limits).items() if name.isupper()}


def test_many_runs_and_loads_give_no_wrong_answer_and_keep_no_memory():
    command = [sys.executable, ROOT / "benchmarks" / "endurance.py", "--runs", "2000", "--loads", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" 0 wrong") == 4, done.stdout + done.stderr
