"""Who wins, and when tuning stops, where the times are scripted and all else is real."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from compiling import tasks_of
from small_models import assert_right, convolution

import tilewright as tw
from tilewright.driver import compilation_of
from tilewright.kernels import kernel_task
from tilewright.options import Options
from tilewright.select.records import Record, read_by_task, read_records
from tilewright.target import parse_target
from tilewright.tuning.record_files import append_records
from tilewright.tuning.runner import LocalRunner, TrialFailure
from tilewright.tuning.timing import RunKernel, TimeModels, Timing
from tilewright.tuning.tuner import Budget, run_tuning

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(16, 6)
CPU = parse_target("cpu", threads=1)


@pytest.fixture(scope="module")
def real():
    with closing(LocalRunner(CPU)) as runner:
        yield runner


class Scripted:
    """Each timing of kernels takes the next of `batches`, which are the candidates' ratios to the best."""

    device, slots, remote = CPU, 1, False

    def __init__(self, real, batches, whole=1.0, lies_after=10**6):
        self.real, self.batches, self.whole, self.honest = real, iter(batches), whole, iter(range(lies_after))

    def measure(self, job):
        if isinstance(job, RunKernel):
            outputs = self.real.measure(job)
            return outputs if next(self.honest, None) is not None else [x + 1 for x in outputs]
        if isinstance(job, TimeModels):
            if isinstance(self.whole, Exception):
                raise self.whole
            untuned, tuned = self.real.measure(job)
            return [untuned, tuned._replace(ratio=self.whole)]
        ratios = next(self.batches, [1.1] * 4) if len(job.programs) > 1 else []
        return [Timing(1e-3 * x, x) for x in (1, *ratios)][: len(job.programs)]


def tuned(path, runner):
    """The choices of the file's trials after three more, and those that compiling takes."""
    model = compilation_of(MODEL, CPU, Options(winograd=False))
    (task,) = model.tasks
    run_tuning(model, path, Budget(trials=3), runner=runner)
    return [r.choices for r in read_records(path) if r.kind == "trial"], task.recorded(read_by_task(path))


def record_of(task, choices, **fields):
    return Record(task.key, CPU.device, CPU.threads, choices, **fields)


@pytest.mark.parametrize(
    ("whole", "winner", "said"),
    [(0.9, 1, "took 0.900 of its untuned time"), (1.0, 0, "no quicker"), (1.01, 0, "no quicker")],
)
def test_the_time_of_the_whole_model_decides(tmp_path, real, capsys, whole, winner, said):
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], whole))
    assert compiled == trials[winner] and said in capsys.readouterr().err
    assert_right(tw.compile(MODEL, records=tmp_path / "r", threads=1, winograd=False), MODEL, FEEDS)


def test_a_verdict_has_no_time_and_the_table_shows_no_gain_for_it(tmp_path, real, capsys):
    trials, _ = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], 1.01))
    verdict = json.loads((tmp_path / "r").read_text().splitlines()[-1])
    assert (verdict["kind"], verdict["choices"], verdict["seconds"]) == ("verdict", trials[0], None)
    assert verdict["overrules"] == pytest.approx(0.9e-3)
    assert "1 ms untuned, 1 ms now" in capsys.readouterr().err
    # The next run's candidates are timed against the quickest trial, and its verdict replaces this one.
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [], 0.9))
    later = read_records(tmp_path / "r")[4:]
    assert [r.seconds for r in later] == [*[pytest.approx(1.1 * 0.9e-3)] * 3, None]
    assert compiled == trials[1] and later[-1].revision == 2


def test_an_earlier_verdict_for_a_runner_up_stands_while_it_beats_the_default(tmp_path, real):
    trials, _ = tuned(path := tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], 0.9))
    _, best, runner_up = read_records(path)
    append_records(path, [best.overruled_by(replace(runner_up, seconds=None))])
    assert tuned(path, Scripted(real, [], 0.9))[1] == trials[2]
    assert tuned(path, Scripted(real, [], 1.1))[1] == trials[0]


def test_tuning_carries_on_from_a_verdict_whose_trials_are_gone(tmp_path, real, capsys):
    (task,) = tasks_of(MODEL, CPU, Options(winograd=False))
    choices = task.candidates[-1].choices
    append_records(tmp_path / "r", [record_of(task, choices, seconds=1e-4, checked=True, kind="model")])
    run_tuning([task], tmp_path / "r", Budget(trials=1), runner=Scripted(real, []))
    assert read_records(tmp_path / "r")[-1].choices == choices
    assert "each alone: 1 ms now" in capsys.readouterr().err


def test_an_algorithm_that_is_no_longer_on_offer_takes_no_part_in_further_tuning(tmp_path, real):
    (task,) = tasks_of(MODEL, CPU, Options(winograd=False))
    gone = record_of(task, {"algorithm": "fourier"}, seconds=1e-9, checked=True)
    append_records(
        tmp_path / "r", [gone, gone.overruled_by(record_of(task, {"algorithm": "fourier", "n": 2}))]
    )
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], 0.9))
    assert trials[1] == task.candidates[0].choices and compiled == trials[2]


def test_a_default_with_no_checked_trial_is_checked_before_it_gets_a_verdict(tmp_path, real):
    (task,) = tasks_of(MODEL, CPU, Options(winograd=False))
    path, default, other = tmp_path / "r", task.candidates[0].choices, task.candidates[1].choices
    unchecked = record_of(task, default, seconds=1.1e-3)
    append_records(path, [record_of(task, other, seconds=1e-3, checked=True), unchecked])
    _, compiled = tuned(path, Scripted(real, [], 1.1, lies_after=0))
    last = read_records(path)[-1]
    assert compiled == other and (last.kind, last.choices, last.failure) == ("model", default, "wrong answer")
    assert tuned(path, Scripted(real, [], 1.1))[1] == default


def test_a_lucky_first_look_does_not_win(tmp_path, real):
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.8, 1.3), (1.2,)]))
    assert compiled == trials[0] and [r.checked for r in read_records(tmp_path / "r")] == [True, False, False]


def test_a_model_that_cannot_run_on_made_up_inputs_keeps_its_records(tmp_path, real, capsys):
    runner = Scripted(real, [(0.9, 0.99), (0.9,)], whole=TrialFailure("refused: bad shape"))
    trials, compiled = tuned(tmp_path / "r", runner)
    assert compiled == trials[1] and "(refused: bad shape)" in capsys.readouterr().err


def doubling(points):
    x = tw.te.placeholder((8,))
    y = tw.te.compute((8,), lambda i: x[i] * 2)
    return kernel_task([x, y], CPU, lambda s, target, choose: choose("n", range(points)), None)


def test_a_rematch_that_an_earlier_release_recorded_is_still_the_one_to_beat(tmp_path, real):
    task, path = doubling(3), tmp_path / "r"
    earlier = [(0, 1e-3, "trial"), (1, 0.9e-3, "trial"), (0, 0.8e-3, "rematch")]
    append_records(path, [record_of(task, {"n": n}, seconds=s, checked=True, kind=k) for n, s, k in earlier])
    run_tuning([task], path, Budget(trials=2), runner=Scripted(real, []), quiet=True)
    assert read_records(path)[-1].seconds == pytest.approx(1.1 * 0.8e-3)
    assert task.recorded(read_by_task(path)) == {"n": 0}


def test_time_goes_to_the_task_that_can_save_most_and_stops_when_none_can(tmp_path, real, capsys):
    small, large = doubling(300), doubling(300)
    small.key, large.uses = "small", 10**6
    run_tuning([small, large], tmp_path / "r", Budget(seconds=3600), runner=Scripted(real, []))
    records = read_by_task(tmp_path / "r")
    assert len(records["small"]) == 1 and 4 < len(records[large.key]) < 300
    assert "Stopped early" in capsys.readouterr().err
