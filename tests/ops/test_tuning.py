"""Every operator gets a valid search space at any shape, and what is picked from it is right.

TILEWRIGHT_TEST_SEEDS=100:120 runs those seeds in place of the usual ones.
"""

import json
import os
from contextlib import closing

import pytest
from ops.cases import MAKERS, random_case

import tilewright as tw
from tilewright import ops
from tilewright.target import parse_target
from tilewright.tuning import runner, tuner

pytestmark = pytest.mark.slow

_RICH = ("conv", "pool", "matmul", "dense", "norm", "softmax", "arg", "resize")  # in schedules to choose from


def seeds(name):
    usual = "0:3" if any(word in name for word in _RICH) else "0:1"
    return range(*map(int, os.environ.get("TILEWRIGHT_TEST_SEEDS", usual).split(":")))


@pytest.fixture(autouse=True, scope="module")
def shared_processes():
    """Starting the two that compile and measure would take longer than each of these tunings."""
    cpu = parse_target()
    with (
        closing(runner.LocalRunner(cpu)) as local,
        closing(tuner.CandidateBuilder(cpu)) as builder,
        pytest.MonkeyPatch.context() as patch,
    ):
        for module, kept in ((runner, local), (tuner, builder)):
            patch.setattr(kept, "close", lambda: None)
            patch.setattr(module, type(kept).__name__, lambda device, kept=kept: kept)
        yield


def test_no_operator_is_left_out():
    assert sorted(MAKERS) == ops.__all__


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name in ops.__all__ for seed in seeds(name)])
def test_tuning_never_fails_and_keeps_the_values(name, seed, tmp_path):
    case, path = random_case(name, seed), tmp_path / "records.jsonl"
    inputs, outputs = case.define(name)
    tw.tune([*inputs, *outputs], records=path, trials=3, quiet=True)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [record for record in records if record.get("failure")] == []
    assert any(record["checked"] for record in records)
    results = tw.build([*inputs, *outputs], records=path)(*case.arrays)
    case.check(results if len(outputs) > 1 else [results])
