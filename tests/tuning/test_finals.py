"""Who wins, and when tuning stops, where the times are scripted and all else is real."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from compiling import tasks_of
from small_models import assert_right, convolution

import tilewright as tw
from tilewright.compiler import Options
from tilewright.driver import compilation_of
from tilewright.kernels import kernel_task
from tilewright.select.records import append_records, read_records
from tilewright.select.task import read_by_task
from tilewright.target import parse_target
from tilewright.tuning.child import TrialFailure
from tilewright.tuning.configurations import model_race
from tilewright.tuning.finals import Rematch
from tilewright.tuning.jobs import RaceModels, RunKernel
from tilewright.tuning.racing import Timing
from tilewright.tuning.rig import LocalRig
from tilewright.tuning.session import Budget, run_tuning

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(16, 6)
CPU = parse_target("cpu", threads=1)


@pytest.fixture(scope="module")
def real():
    with closing(LocalRig(CPU)) as rig:
        yield rig


class Scripted:
    """Each race of kernels takes the next of `races`, which are the challengers' ratios."""

    device, slots, remote = CPU, 1, False

    def __init__(self, real, races, in_model=(), whole=1.0, lies_after=None):
        self.real, self.races, self.in_model, self.whole = real, iter(races), in_model, whole
        self.honest = iter(range(lies_after or 10**6))

    def measure(self, job):
        if isinstance(job, RunKernel):
            outputs = self.real.measure(job)
            return outputs if next(self.honest, None) is not None else [x + 1 for x in outputs]
        if isinstance(job, RaceModels):
            if isinstance(self.whole, Exception):
                raise self.whole
            kernels = self.real.measure(job)[0][0]
            return [
                [dict.fromkeys(kernels, x) for x in (1, *(self.in_model if job.by_kernel else [self.whole]))]
            ]
        ratios = next(self.races, [1.1] * 4) if len(job.programs) > 1 else []
        return [Timing(1e-3 * x, x) for x in (1, *ratios)][: len(job.programs)]


def tuned(path, rig):
    """The choices of the three trials, and those that compiling takes."""
    options = Options(winograd=False)
    compilation = compilation_of(MODEL, CPU, options)
    (task,) = compilation.tasks
    finals = replace(model_race(compilation), lineups=3)
    run_tuning([task], path, Budget(trials=3), rig=rig, finals=finals)
    return [r.choices for r in read_records(path) if r.kind == "trial"], task.recorded(read_by_task(path))


@pytest.mark.parametrize(
    ("in_model", "whole", "winner"),
    [((0.9, 0.95), 0.9, 1), ((0.95, 0.9), 0.9, 2), ((1.1, 1.0), 0.9, 0), ((0.9, 0.95), 1.01, 0)],
    ids=["upheld", "runner-up", "slower in the model", "slower as a whole"],
)
def test_the_time_in_the_whole_model_decides(tmp_path, real, in_model, whole, winner):
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], in_model, whole))
    assert compiled == trials[winner]
    assert_right(tw.compile(MODEL, records=tmp_path / "r", threads=1, winograd=False), MODEL, FEEDS)


def test_a_verdict_has_no_time_and_the_table_shows_no_gain_for_it(tmp_path, real, capsys):
    trials, _ = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], (0.9, 0.95), 1.01))
    verdict = json.loads((tmp_path / "r").read_text().splitlines()[-1])
    assert (verdict["kind"], verdict["choices"], verdict["seconds"]) == ("verdict", trials[0], None)
    assert verdict["overrules"] == pytest.approx(0.9e-3)
    assert "1 ms untuned, 1 ms now" in capsys.readouterr().err
    # The next run's challengers race the quickest trial, and its verdict replaces this one.
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [], (0.9, 0.95, 0.95), 0.9))
    later = read_records(tmp_path / "r")[4:]
    assert [r.seconds for r in later] == [*[pytest.approx(1.1 * 0.9e-3)] * 3, None]
    assert compiled == trials[1] and later[-1].revision == 2


def test_tuning_carries_on_from_a_verdict_whose_trials_are_gone(tmp_path, real, capsys):
    (task,) = tasks_of(MODEL, CPU, Options(winograd=False))
    choices = task.candidates[-1].choices
    append_records(tmp_path / "r", [replace(task.record(choices), seconds=1e-4, checked=True, kind="model")])
    run_tuning([task], tmp_path / "r", Budget(trials=1), rig=Scripted(real, []))
    assert read_records(tmp_path / "r")[-1].choices == choices
    assert "each alone: 1 ms now" in capsys.readouterr().err


def test_an_algorithm_that_is_no_longer_on_offer_takes_no_part_in_further_tuning(tmp_path, real):
    (task,) = tasks_of(MODEL, CPU, Options(winograd=False))
    gone = replace(task.record({"algorithm": "fourier"}), seconds=1e-9, checked=True)
    append_records(tmp_path / "r", [gone, gone.overruled_by(task.record({"algorithm": "fourier", "n": 2}))])
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.9, 0.99), (0.9,)], (0.95, 0.9), 0.9))
    assert trials[1] == task.candidates[0].choices and compiled == trials[3]


def test_a_finalist_is_checked_before_it_wins(tmp_path, real):
    rig = Scripted(real, [(0.9, 0.99), (0.9,)], (0.95, 0.5), 0.9, lies_after=2)
    trials, compiled = tuned(tmp_path / "r", rig)
    assert compiled == trials[1] and read_records(tmp_path / "r")[-1].failure == "wrong answer"


def test_a_lucky_first_look_does_not_win(tmp_path, real):
    trials, compiled = tuned(tmp_path / "r", Scripted(real, [(0.8, 1.3), (1.2,)]))
    assert compiled == trials[0] and [r.checked for r in read_records(tmp_path / "r")] == [True, False, False]


def test_a_model_that_cannot_run_on_made_up_inputs_keeps_its_records(tmp_path, real, capsys):
    rig = Scripted(real, [(0.9, 0.99), (0.9,)], whole=TrialFailure("refused: bad shape"))
    trials, compiled = tuned(tmp_path / "r", rig)
    assert compiled == trials[1] and "(refused: bad shape)" in capsys.readouterr().err


def doubling(points):
    x = tw.te.placeholder((8,))
    y = tw.te.compute((8,), lambda i: x[i] * 2)
    return kernel_task([x, y], CPU, lambda s, target, choose: choose("n", range(points)), None)


def test_a_rematch_undoes_a_win_by_luck(tmp_path, real):
    task, rig = doubling(2), Scripted(real, [(0.9,), (0.9,), (0.95,), (0.95,)])
    run_tuning([task], tmp_path / "r", Budget(trials=2), rig=rig, finals=Rematch(), quiet=True)
    assert [r.kind for r in read_records(tmp_path / "r")] == ["trial", "trial", "rematch"]
    assert task.recorded(read_by_task(tmp_path / "r")) == {"n": 0}


def test_time_goes_to_the_task_that_can_save_most_and_stops_when_none_can(tmp_path, real, capsys):
    small, large = doubling(300), doubling(300)
    small.key, large.uses = "small", 10**4
    run_tuning([small, large], tmp_path / "r", Budget(seconds=3600), rig=Scripted(real, []))
    records = read_by_task(tmp_path / "r")
    assert len(records["small"]) == 1 and 4 < len(records[large.key]) < 300
    assert "Stopped early" in capsys.readouterr().err
