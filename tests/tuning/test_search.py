"""The search, against made-up times: nothing is compiled or measured."""

import math
import subprocess
import sys
from collections import defaultdict
from itertools import product
from random import Random
from unittest import mock

import numpy as np
import pytest

from tilewright import te
from tilewright.ir.stage import Kernel
from tilewright.kernels import kernel_task
from tilewright.select.records import by_task
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.target import parse_target
from tilewright.tuning import timing
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.measurer import TrialResult
from tilewright.tuning.search import BATCH, Search

CPU = parse_target("cpu", threads=1)


class Listed(Task):
    """Its estimate knows nothing of `style`, and is wrong about `depth`."""

    work = schedule = candidates = None

    def __init__(self, size):
        x = te.placeholder((size,))
        self.work = Kernel.of([x, te.compute((size,), lambda i: x[i] + 1)]).stages, {}
        self.key, self.target = f"listed {size}", CPU
        points = product("abcdef", range(1, 9), range(1, 7))
        found = [Candidate({"style": s, "depth": d, "wide": w}, size * (100 + d + w)) for s, d, w in points]
        self.candidates = sorted(found, key=lambda candidate: candidate.cycles)


def listed_seconds(choices):
    return (1 - 0.2 * (choices["style"] == "e")) * (100 + 3 * abs(choices["depth"] - 6) + choices["wide"])


def searched(task, seconds, trials, earlier=()):
    """A search that starts from the `earlier` records, after so many trials."""
    model = CostModel(earlier)
    search = Search(task, by_task(earlier), model)
    while len(search.trials) < trials:
        search.look_ahead()
        for choices in search.take(BATCH):
            taken = seconds(choices)
            wins = not search.best or taken < search.seconds
            record = search.record(TrialResult(choices, taken, wins))
            search.note(record)
            model.add(record)
    return search


def test_the_default_comes_first_and_the_best_is_found_against_the_estimate():
    search = searched(task := Listed(1000), listed_seconds, 41)
    assert search.trials[0].choices == task.candidates[0].choices
    assert search.best.choices == {"style": "e", "depth": 6, "wide": 1}
    assert len({str(record.choices) for record in search.trials}) == 41


def test_what_other_kernels_taught_finds_a_good_point_in_the_first_batch():
    others = [r for size in (10, 300, 5000) for r in searched(Listed(size), listed_seconds, 33).trials]
    taught, untaught = (searched(Listed(1000), listed_seconds, 5, earlier) for earlier in (others, ()))
    assert taught.seconds < 1.05 * listed_seconds({"style": "e", "depth": 6, "wide": 1}) < untaught.seconds
    assert taught.trials[1].choices["style"] == "e"


def tables_of_times(rng):
    """Tasks on one made-up device. Each option has an error that all tasks share, and one in each task."""
    shared = defaultdict(lambda: rng.normal(0, 0.05))
    for size in range(1000, 6000, 1000):
        task, own, times = Listed(size), defaultdict(lambda: rng.normal(0, 0.03)), {}
        for choices, cycles in task.candidates:
            error = sum(shared[x] + own[x] for x in choices.items()) + rng.normal(0, 0.01)
            times[str(choices)] = cycles * math.exp(error)
        yield task, times


def test_the_search_beats_random_and_the_estimates_order_and_more_so_after_other_tasks():
    rng, slower = np.random.default_rng(0), defaultdict(list)
    for _ in range(5):
        learnt = []
        for task, times in tables_of_times(rng):
            alone, taught = (searched(task, lambda c, t=times: t[str(c)], 13, x) for x in ((), learnt))
            learnt += taught.trials
            default, *others = times.values()
            bests = {
                "random": np.mean([min(default, *rng.choice(others, 12, replace=False)) for _ in range(20)]),
                "in order": min(default, *others[:12]),
                "alone": alone.seconds,
                "taught": taught.seconds,
            }
            for name, best in bests.items():
                slower[name].append(best / min(times.values()) - 1)
    mean = {name: np.mean(found) for name, found in slower.items()}
    assert mean["taught"] < mean["alone"] < min(mean["random"], mean["in order"])
    assert mean["taught"] < mean["random"] / 2


def test_a_search_repeats_exactly():
    first, second = (searched(Listed(1000), listed_seconds, 13).trials for _ in range(2))
    assert [record.choices for record in first] == [record.choices for record in second]


def test_evolution_beats_random_search_in_a_users_space_of_millions():
    def space(s, target, choose):
        for name in "abcde":
            choose(name, range(1, 33))

    def seconds(choices):
        return math.exp(
            sum(abs(math.log(choices[name] / goal)) for name, goal in zip("abcde", (3, 7, 12, 20, 5))) / 3
        )

    x, random = te.placeholder((4,)), Random(0)
    task = kernel_task([x, te.compute((4,), lambda i: x[i] + 1)], CPU, space, None)
    search = searched(task, seconds, 81)
    at_random = min(seconds({name: random.randrange(1, 33) for name in "abcde"}) for _ in range(4 * 81))
    assert search.seconds < min(at_random, 1.2)
    resumed = searched(task, seconds, 85, search.trials)
    assert len({str(record.choices) for record in resumed.trials}) == 85
    assert np.median([record.seconds for record in resumed.trials[81:]]) < 2 * search.seconds


def test_paired_timing_sees_through_drift_and_drops_a_clear_loser(monkeypatch):
    clock, calls, rng = [0.0], [0] * 4, np.random.default_rng(0)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def timer(n, seconds):
        def timed():
            calls[n] += 1
            taken = seconds * (1 + 0.3 * math.sin(clock[0] * 20)) * (1 + 0.01 * rng.standard_normal())
            clock[0] += taken
            return taken

        return timed

    timings = timing.time_paired([timer(n, x * 1e-3) for n, x in enumerate((1, 0.97, 1.02, 2))], 0.1)
    np.testing.assert_allclose([x.ratio for x in timings[:3]], [1, 0.97, 1.02], atol=0.01)
    assert calls[3] == 3 and timings[3].ratio > 1.8 and calls[1] > 50


def test_a_program_that_is_preempted_in_most_rounds_does_not_lose_by_it():
    preempted = iter([1e-3, 0.02, 0.02, 1e-3, 0.02])
    with mock.patch.object(timing, "_WARM_UP", 0):
        assert timing.time_paired([lambda: next(preempted), lambda: 1.1e-3], 0)[1].ratio == 1


@pytest.mark.parametrize(
    ("module", "unwanted"), [("driver", "tilewright.tuning"), ("tuning.tuner", "tilewright.cluster")]
)
def test_compiling_imports_no_tuner_and_tuning_imports_no_dask_or_scikit_learn(module, unwanted):
    absent = {unwanted, "distributed", "sklearn"}
    code = f"import sys, tilewright.{module}; assert not {absent} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
