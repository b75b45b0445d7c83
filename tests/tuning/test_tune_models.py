"""`tw.tune`, seen through the records that it writes and the models that they give."""

import json
from contextlib import closing

import numpy as np
import pytest
from compiling import calls_of, tasks_of
from host_targets import FOREIGN
from onnx_builder import Builder, one_node, randn
from small_models import assert_right, bfloat16_weights, classifier, convolution, embedding, stored_in

import tilewright as tw
from tilewright.ir.expr import FP16_TYPES, LOW_BIT_TYPES
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.tuning.measurer import CandidateBuilder, Measurer
from tilewright.tuning.runner import LocalRunner
from tilewright.tuning.table import list_tasks

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(16, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def tune(path, trials, model=MODEL, **options):
    """All the file's trials afterwards."""
    tw.tune(model, records=path, trials=trials, threads=1, quiet=True, **options)
    records = [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]
    return [record for record in records if record["kind"] == "trial"]


def test_a_tuned_model_stays_right_and_every_task_is_measured(path, recwarn):
    model, feeds = classifier()
    records = tune(path, 8, model)
    assert len(records) == 8 and not any(record["failure"] for record in records)
    measured = {record["task"].partition("(")[0] for record in records if record["checked"]}
    assert measured == {"conv", "max_pool", "global_average_pool", "matmul"}
    assert_right(tw.compile(model, records=path, threads=1), model, feeds)
    assert not recwarn.list


def test_one_record_serves_every_epilogue_of_a_computation(path):
    b = Builder()
    x = b.input(randn(1, 19, 5, 7))
    y = b.node("Relu", b.node("Conv", x, randn(19, 19, 3, 3), pads=[1] * 4))
    model = b.model(b.node("Add", b.node("Conv", y, -randn(19, 19, 3, 3), pads=[1] * 4), x))
    assert len({record["task"] for record in tune(path, 2, model)}) == 1
    assert_right(tw.compile(model, records=path, threads=1), model, b.feeds)


def test_tuning_resumes_after_a_torn_line_and_repeats_no_trial(path):
    first = tune(path, 2)
    path.write_text(path.read_text() + '{"version": 1, "task": "co')
    with pytest.warns(UserWarning, match="skipped lines"):
        records = tune(path, 2)
    assert records[:2] == first
    assert len({json.dumps(record["choices"]) for record in records}) == len(records) == 4


def test_without_winograd_only_direct_candidates_are_tried(path):
    records = tune(path, 3, convolution(32, 24)[0], winograd=False)
    assert {record["choices"]["algorithm"] for record in records} == {"direct"}


def test_the_shortest_budget_still_gives_a_record_and_the_table(path, capsys):
    tw.tune(MODEL, records=path, seconds=1e-9)
    assert len(path.read_text().splitlines()) == 1
    printed = capsys.readouterr()
    assert not printed.out and "GFLOP/s" in printed.err and "conv 1x16x6x6" in printed.err


def test_only_the_tasks_that_are_named_are_tuned_and_compiling_says_so(path):
    model, device, said = classifier()[0], parse_target("cpu", 1), []
    listed = list_tasks(tasks_of(model, device, Options()))[1:]
    assert [line.split()[0] for line in listed] == [str(n) for n in range(len(listed))]
    pools = [n for n, line in enumerate(listed) if "pool" in line]
    records = tune(path, 2, model, tasks=pools)
    assert {record["task"].partition("(")[0] for record in records} == {"max_pool", "global_average_pool"}
    calls_of(model, device, Options(records=path), said.append)
    assert said[0].startswith("2 of ") and "never tuned at these shapes: tasks 0 (conv" in said[0]


def test_a_quantised_model_passes_its_checks(path):
    b, scale, zero = Builder(), np.float32(0.05), np.uint8(100)
    x = b.input(np.random.default_rng(0).integers(0, 256, (1, 32, 9, 9)).astype("uint8"))
    weights = (randn(32, 32, 3, 3) * 30).clip(-127, 127).astype("int8")
    y = b.node("QLinearConv", x, scale, zero, weights, scale / 9, np.int8(0), scale * 3, zero, pads=[1] * 4)
    records = tune(path, 3, b.model(y))
    assert records[0]["checked"] and not any(record["failure"] for record in records)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_other_types_are_tuned_too(path, dtype):
    model, _ = one_node("MatMul", randn(5, 7).astype(dtype), randn(7, 19).astype(dtype))
    assert tune(path, 1, model)[0]["checked"]


def test_weights_that_are_kept_in_bfloat16_are_tuned(path):
    model, feeds = bfloat16_weights()
    first, second = tune(path, 2, model)
    assert "const bfloat16" in first["task"] and first["checked"] and second["seconds"]
    assert_right(tw.compile(model, records=path, threads=1), model, feeds)


def test_every_stored_type_is_timed_and_checked():
    cpu, failures = parse_target("cpu", 1), {}
    with closing(LocalRunner(cpu)) as runner, closing(CandidateBuilder(cpu)) as builder:
        for dtype in (*LOW_BIT_TYPES, *FP16_TYPES):
            (task,) = tasks_of(stored_in(dtype), cpu, Options())
            (built,) = builder.build(task, [task.candidates[0].choices])
            assert built.program.outputs[0].dtype == dtype
            failures[dtype] = Measurer(runner).measure(task, [built], None, 0)[0].failure
    assert failures == dict.fromkeys((*LOW_BIT_TYPES, *FP16_TYPES))


def test_a_model_with_nothing_to_tune_says_so_and_leaves_a_usable_file(path):
    model, feeds = embedding()
    with pytest.warns(UserWarning, match="nothing to tune"):
        assert tune(path, 1, model) == []
    assert_right(tw.compile(model, records=path), model, feeds)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"seconds": 0}, tw.InputError, "seconds"),
        ({"seconds": float("nan")}, tw.InputError, "seconds"),
        ({"trials": "3"}, tw.InputError, "trials"),
        ({"target": FOREIGN}, tw.TargetError, "but this is"),
        ({"records": "no such folder/records.jsonl"}, tw.TuningError, "cannot write"),
        ({"tasks": [1]}, tw.InputError, "no task 1. The tasks are 0 to 0"),
        ({"tasks": "0"}, tw.InputError, "list of numbers"),
        ({"tasks": 0}, tw.InputError, "list of numbers"),
        ({"tasks": []}, tw.InputError, "empty"),
        ({"certificates": "folder"}, tw.InputError, "for a scheduler"),
        ({"records": None}, tw.InputError, "records"),
    ],
)
def test_a_bad_option_is_explained_before_anything_is_written(path, options, error, cause):
    with pytest.raises(error, match=cause):
        tw.tune(MODEL, **{"records": path, **options})
    assert not path.exists()


def test_a_file_of_something_else_is_never_appended_to(path):
    path.write_text("my notes\n")
    with pytest.raises(tw.TuningError, match="holds no tuning records"):
        tune(path, 1)
    assert path.read_text() == "my notes\n"


def test_a_record_whose_algorithm_needs_fixed_sizes_is_not_called_missing(path):
    b = Builder()
    model = b.model(b.node("MatMul", b.input(randn(16, 32), "x", ["rows", 32]), randn(32, 32)))
    (record,) = tune(path, 1, model, input_shapes={"x": (16, 32)})
    path.write_text(json.dumps(record | {"choices": {"algorithm": "paired"}}) + "\n")
    said = []
    with pytest.warns(UserWarning, match="untuned"):
        calls_of(model, parse_target("cpu", 1), Options(records=path), said.append)
    assert "1 tuned only with algorithms that need fixed sizes" in said[0]
