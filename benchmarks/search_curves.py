"""How quickly the search finds a good schedule, against random order and the estimate's order.

A pool is drawn from each kernel's space: the default and a random sample of the rest. It is compiled once
and timed in seven passes, and the searches are replayed over it. A search sees the mean of two passes, and
its best so far is scored by the median of the others. "With other kernels" starts from the records of the
searches of all the other kernels. The times are kept in the work folder, and reused when they are there.
"""

import argparse
import itertools
import json
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np

from tilewright import driver
from tilewright.ir.choose import key_of
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.target import parse_target
from tilewright.tuning.cost_model import CostModel, traits_of
from tilewright.tuning.measurer import CLEAR_WIN, FIRST_LOOK, CandidateBuilder, TrialResult
from tilewright.tuning.runner import LocalRunner
from tilewright.tuning.search import BATCH, HOPELESS, Search
from tilewright.tuning.timing import TimeKernels

DEVICE = parse_target("cpu", threads=1)
MODELS = {"resnet50": 5, "minilm": 2, "mobilenetv2": 3}  # and how many kernels of each
PASSES, TRIALS, REPLAYS = 7, 17, 10
SHOWN = (1, 3, 5, 9, 13, 17)
COLOURS = ("#999999", "#d95f02", "#1b9e77", "#3a5fcd")


def build(models, size):
    """For each kernel, its task and the candidates of its pool, each with what was built for it."""
    random, pools = Random(0), []
    with closing(CandidateBuilder(DEVICE)) as builder:
        for name, count in MODELS.items():
            tasks = driver.compilation_of(models / f"{name}.onnx", DEVICE).tasks
            tasks = [task for task in tasks if len(promising(task)) > size]
            for task in random.sample(tasks, min(count, len(tasks))):
                default, *others = promising(task)
                pool = [default, *sorted(random.sample(others, size - 1), key=lambda c: c.cycles)]
                pools.append((task, pool, builder.build(task, [candidate.choices for candidate in pool])))
    return pools


def promising(task):
    return [c for c in task.candidates if c.cycles <= HOPELESS * task.candidates[0].cycles]


def measure(pools, size):
    """Each candidate's time over the default's, from passes that are far apart and shuffled."""
    random, ratios = Random(0), np.ones((len(pools), size, PASSES))
    with closing(LocalRunner(DEVICE)) as runner:
        for turn, (number, (_, _, built)) in itertools.product(range(PASSES), enumerate(pools)):
            for batch in np.array_split(random.sample(range(1, size), size - 1), size // (2 * BATCH)):
                timed = [built[n] for n in (0, *batch)]
                constant = [[t in x.plan.kernel.constants for t in x.plan.kernel.inputs] for x in timed]
                job = TimeKernels([x.program for x in timed], constant, 4 * DEVICE.l3, FIRST_LOOK)
                ratios[number, batch, turn] = [timing.ratio for timing in runner.measure(job)[1:]]
    return [
        {"key": task.key, "traits": traits_of(task), "candidates": pool}
        | {"seen": own[:, :2].mean(1).tolist(), "true": np.median(own[:, 2:], 1).tolist()}
        for (task, pool, _), own in zip(pools, ratios)
    ]


class Pool(Task):
    """A task whose space is a pool's default and a random three quarters of the rest."""

    work = schedule = candidates = None

    def __init__(self, pool, random):
        size = len(pool["candidates"])
        kept = [0, *sorted(random.sample(range(1, size), size * 3 // 4))]
        self.key, self.traits, self.target = pool["key"], pool["traits"], DEVICE
        self.candidates = [Candidate(*pool["candidates"][n]) for n in kept]
        self.times = {
            key_of(c.choices): (pool["seen"][n], pool["true"][n]) for n, c in zip(kept, self.candidates)
        }


def searched(task, earlier=()):
    """The records of the real search, which the pool answers."""
    search = Search(task, {}, CostModel(earlier))
    search.traits = task.traits
    while len(search.trials) < TRIALS:
        search.look_ahead()
        for choices in search.take(BATCH):
            seconds = task.times[key_of(choices)][0]
            wins = not search.best or seconds < CLEAR_WIN * search.seconds
            search.note(search.record(TrialResult(choices, seconds, wins)))
    return search.trials


def curve(task, order):
    """After each trial, the per cent by which the winner so far is slower than the pool's best."""
    least, best, found = min(true for _, true in task.times.values()), (np.inf, np.inf), []
    for choices in order[:TRIALS]:
        if (times := task.times[key_of(choices)])[0] < CLEAR_WIN * best[0]:
            best = times
        found.append(100 * (best[1] / least - 1))
    return found


def replay(pools):
    """For each search, its curves by replay and kernel."""
    curves = {}
    for seed in range(REPLAYS):
        random = Random(seed)
        tasks = [Pool(pool, random) for pool in pools]
        alone = {task: searched(task) for task in tasks}
        for task in tasks:
            others = [record for other in tasks if other is not task for record in alone[other]]
            default, *ranked = (candidate.choices for candidate in task.candidates)
            for name, order in {
                "random": [default, *random.sample(ranked, len(ranked))],
                "the estimate's order": [default, *ranked],
                "search, alone": [record.choices for record in alone[task]],
                "search, with other kernels": [record.choices for record in searched(task, others)],
            }.items():
                curves.setdefault(name, []).append(curve(task, order))
    return {name: np.reshape(found, (REPLAYS, len(pools), TRIALS)) for name, found in curves.items()}


def chart(means):
    top = np.ceil(max(curve.max() for curve in means.values()))

    def at(trials, excess):
        return 50 + 480 * (trials - 1) / (TRIALS - 1), round(250 - 220 * excess / top, 1)

    def text(x, y, words, more='text-anchor="middle"'):
        return f'<text x="{x}" y="{y}" {more}>{words}</text>'

    parts = ['<rect width="560" height="295" fill="white"/>', text(290, 287, "trials")]
    parts.append(text(10, 16, "% slower than the pool's best, mean of the kernels", ""))
    parts += [text(at(n, 0)[0], 268, n) for n in range(1, TRIALS + 1, BATCH)]
    for excess in range(0, int(top) + 1, 1 + int(top) // 8):
        y = at(1, excess)[1]
        parts += [f'<path d="M50 {y}H530" stroke="#e5e5e5"/>', text(35, y + 4, excess)]
    for row, ((name, mean), colour) in enumerate(zip(means.items(), COLOURS)):
        points = " ".join("{},{}".format(*at(n, excess)) for n, excess in enumerate(mean, 1))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(370, 48 + 17 * row, name, f'fill="{colour}"'))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="560" height="295" font-family="sans-serif"'
    return "\n".join([f'{opening} font-size="13">', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, help="the folder that make_models.py filled")
    parser.add_argument("work", type=Path, help="a folder for the times")
    parser.add_argument("--pool", type=int, default=36, help="candidates of each kernel, at least 24")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the curves in")
    args = parser.parse_args()
    if args.pool < 24:
        parser.error("a pool needs at least 24 candidates")
    args.work.mkdir(exist_ok=True)
    timed = args.work / f"pools-{args.pool}.json"
    if not timed.exists():
        timed.write_text(json.dumps(measure(build(args.models, args.pool), args.pool)))
    curves = replay(json.loads(timed.read_text()))
    print(f"| Trials | {' | '.join(map(str, SHOWN))} | Mean | Ahead of random by |")
    print("| --- |" + " --: |" * (len(SHOWN) + 2))
    for name, found in curves.items():
        cells = " | ".join(f"{found[..., n - 1].mean():.1f}" for n in SHOWN)
        lead = (curves["random"] - found).mean((0, 2))  # for each kernel
        error = lead.std(ddof=1) / np.sqrt(len(lead))
        print(f"| {name} | {cells} | {found.mean():.1f} | {lead.mean():.1f} ± {error:.1f} |")
    if args.chart:
        args.chart.write_text(chart({name: found.mean((0, 1)) for name, found in curves.items()}))


if __name__ == "__main__":
    main()
