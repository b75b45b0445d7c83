"""Which record a compilation follows. The records are written by hand, so nothing is measured."""

import json

import pytest
from compiling import calls_of
from onnx_builder import run_model, run_onnxruntime
from small_models import assert_close, convolution

import tilewright as tw
from tilewright.options import Options
from tilewright.select.records import VERSION
from tilewright.target import parse_target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

MODEL, FEEDS = convolution()
CPU = parse_target("cpu", threads=2)
TASK = (
    "conv(float32[1,16,12,12], const float32[16,16,3,3], "
    "dilations=[1,1], groups=1, pads=[[1,1],[1,1]], strides=[1,1])"
)


def record(algorithm, seconds=1e-3, choices=(), **changes):
    fields = {"version": 1, "task": TASK, "device": CPU.device, "threads": 2, "seconds": seconds}
    fields |= {"choices": {"algorithm": algorithm, **dict(choices)}, "checked": True, "failure": None}
    return json.dumps(fields | changes)


@pytest.fixture
def write(tmp_path):
    def write(*lines):
        (tmp_path / "records.jsonl").write_text("\n".join(lines))
        return tmp_path / "records.jsonl"

    return write


def algorithm(path, winograd=True):
    """The convolution's, once the model has been found right."""
    ours = run_model(MODEL, FEEDS, records=path, winograd=winograd)
    assert_close(ours, run_onnxruntime(MODEL, FEEDS))
    steps = calls_of(MODEL, CPU, Options(records=path, winograd=winograd))
    (anchor,) = (s.group.anchor for s in steps if s.group.anchor)
    return f"winograd{anchor.attrs['tile']}" if "tile" in anchor.attrs else "direct"


@pytest.mark.parametrize("winner", ["direct", "winograd2", "winograd4", "winograd6"])
def test_the_fastest_checked_record_wins(write, winner):
    others = [record("winograd2", 2e-3), record("direct", 1e-4, checked=False), record("winograd4", 3e-3)]
    assert algorithm(write(others[0], record(winner), *others[1:])) == winner


def test_without_winograd_its_records_are_passed_over(write):
    assert algorithm(write(record("winograd4"), record("direct", 1.0)), winograd=False) == "direct"
    assert algorithm(write(record("winograd4")), winograd=False) == "direct"


def test_an_algorithm_from_another_release_is_passed_over(write):
    assert algorithm(write(record("fourier", 1e-9), record("winograd2"))) == "winograd2"


def test_a_verdict_for_an_algorithm_that_is_not_on_offer_gives_way_to_the_best_trial(write):
    verdict = record("fourier", None, version=2, kind="verdict", overrules=1e-3, revision=1)
    assert algorithm(write(record("winograd2"), record("direct", 2e-3), verdict)) == "winograd2"


@pytest.mark.parametrize("other", [{"device": "x86_64/other/sse"}, {"task": "conv()"}])
def test_records_of_something_else_are_not_used_and_that_is_reported(write, other):
    assert algorithm(write(record("direct", 1e-9, **other), record("winograd2"))) == "winograd2"
    with pytest.warns(UserWarning, match="so the model is untuned"):
        assert algorithm(write(record("winograd2", **other))) == algorithm(None)


@pytest.mark.parametrize("choices", [{"rows": 99}, {"rows": "many"}, {"colour": 1}])
def test_a_choice_that_is_not_on_offer_takes_the_nearest_and_is_reported(write, choices):
    with pytest.warns(UserWarning, match=f"recorded {next(iter(choices))} is not on offer"):
        assert algorithm(write(record("winograd2", choices=choices))) == "winograd2"


@pytest.mark.parametrize(
    "line",
    [
        record("direct")[:50],
        "[]",
        record("direct", -1.0),
        record("direct", version=VERSION + 1),
        record(["direct"]),
    ],
    ids=["torn", "list", "negative", "newer", "nested"],
)
def test_a_line_that_is_no_record_is_skipped_and_reported(write, line):
    with pytest.warns(UserWarning, match="not records: 1"):
        assert algorithm(write(line, record("winograd2", 1.0))) == "winograd2"


def test_a_file_from_a_newer_release_asks_for_an_upgrade(write):
    with pytest.raises(tw.TuningError, match="upgrade"):
        tw.compile(
            MODEL, records=write(record("direct", version=VERSION + 1), record("direct", version=VERSION + 1))
        )
