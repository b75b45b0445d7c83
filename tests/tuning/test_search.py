"""The search, against made-up times: nothing is compiled or measured."""

import math
import subprocess
import sys
from dataclasses import replace
from itertools import product
from random import Random
from unittest import mock

import numpy as np
import pytest

from tilewright import te
from tilewright.kernels import kernel_task
from tilewright.select.task import Task, by_task
from tilewright.spaces import Candidate
from tilewright.target import parse_target
from tilewright.tuning import racing
from tilewright.tuning.learned import Experience
from tilewright.tuning.progress import HEAT, Progress

CPU = parse_target("cpu", threads=1)


class Listed(Task):
    """Its estimate knows nothing of `style`, and is wrong about `depth`."""

    work = schedule = candidates = None

    def __init__(self, size):
        self.key, self.target, self.traits = f"listed {size}", CPU, {"flops": math.log(size)}
        points = product("abcdef", range(1, 9), range(1, 7))
        found = [Candidate({"style": s, "depth": d, "wide": w}, size * (100 + d + w)) for s, d, w in points]
        self.candidates = sorted(found, key=lambda candidate: candidate.cycles)


def listed_seconds(choices):
    return (1 - 0.2 * (choices["style"] == "e")) * (100 + 3 * abs(choices["depth"] - 6) + choices["wide"])


def search(progress, seconds, trials):
    while len(progress.trials) < trials:
        progress.look_ahead()
        for choices in progress.take(HEAT):
            wins = not progress.best or seconds(choices) < progress.seconds
            progress.note(replace(progress.task.record(choices), seconds=seconds(choices), checked=wins))
    return progress


def test_the_default_comes_first_and_the_best_is_found_against_the_estimate():
    progress = search(Progress(task := Listed(1000), {}), listed_seconds, 41)
    assert progress.trials[0].choices == task.candidates[0].choices
    assert progress.best.choices == {"style": "e", "depth": 6, "wide": 1}
    assert len({str(record.choices) for record in progress.trials}) == 41


def test_every_heat_takes_a_step_of_one_choice_from_the_best():
    progress = Progress(Listed(1000), {})
    for trials in (5, 9, 13):
        search(progress, listed_seconds, trials).look_ahead()
        best = progress.best.choices.items()
        assert any(len(choices.items() - best) == 1 for choices in progress.queue)


@pytest.fixture(scope="module")
def experience():
    others = (search(Progress(Listed(size), {}), listed_seconds, 33) for size in (10, 300, 5000))
    return Experience(record for other in others for record in other.trials)


def test_what_other_kernels_taught_finds_a_good_point_in_the_first_heat(experience):
    taught, untaught = Progress(Listed(1000), {}), Progress(Listed(1000), {})
    assert experience.refit() and not experience.refit()
    taught.search.correct(experience.correction(taught.task))
    best = listed_seconds({"style": "e", "depth": 6, "wide": 1})
    assert (
        search(taught, listed_seconds, 5).seconds < 1.05 * best < search(untaught, listed_seconds, 5).seconds
    )


def test_a_similar_kernels_winner_is_tried_next(experience):
    progress = search(Progress(Listed(1000), {}), listed_seconds, 1)
    progress.search.seed(seeds := experience.seeds(progress.task))
    progress.look_ahead()
    assert progress.queue[0] == seeds[0].choices and seeds[0].choices["style"] == "e"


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
    progress = search(Progress(task, {}), seconds, 81)
    at_random = min(seconds({name: random.randrange(1, 33) for name in "abcde"}) for _ in range(4 * 81))
    assert progress.seconds < min(at_random, 1.2)
    resumed = Progress(task, by_task(progress.trials))
    assert resumed.search.leaders(3) == progress.search.leaders(3)


def test_a_race_sees_through_drift_and_drops_a_clear_loser(monkeypatch):
    clock, calls, rng = [0.0], [0] * 4, np.random.default_rng(0)
    monkeypatch.setattr(racing.time, "perf_counter", lambda: clock[0])

    def timer(n, seconds):
        def timed():
            calls[n] += 1
            taken = seconds * (1 + 0.3 * math.sin(clock[0] * 20)) * (1 + 0.01 * rng.standard_normal())
            clock[0] += taken
            return taken

        return timed

    timings = racing.race([timer(n, x * 1e-3) for n, x in enumerate((1, 0.97, 1.02, 2))], 0.1)
    np.testing.assert_allclose([timing.ratio for timing in timings[:3]], [1, 0.97, 1.02], atol=0.01)
    assert calls[3] == 3 and timings[3].ratio > 1.8 and calls[1] > 50


def test_a_rival_that_is_preempted_in_most_rounds_does_not_lose_by_it():
    preempted = iter([1e-3, 0.02, 0.02, 1e-3, 0.02])
    with mock.patch.object(racing, "_WARM_UP", 0):
        assert racing.race([lambda: next(preempted), lambda: 1.1e-3], 0)[1].ratio == 1


def test_compiling_never_imports_scikit_learn_or_dask():
    code = "import sys, tilewright.driver; assert not {'sklearn', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
