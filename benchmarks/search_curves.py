"""How quickly each part of the search finds a good schedule, on kernels that it was not trained on.

A pool is drawn from each kernel's space: the default and a random sample of the rest. It is compiled once
and timed in nine passes, and the searches are replayed over it. A search sees the mean of two passes, and its
best so far is scored by the median of the others. The learned model is trained on replayed searches of all
the other kernels. Each stage is kept in the work folder, and skipped when it is already there.
"""

import argparse
import itertools
import json
import pickle
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
from tilewright.tuning.learned import Experience
from tilewright.tuning.progress import HEAT, Progress

from tilewright.compiler import Options
from tilewright.driver import compilation_of
from tilewright.ir.choose import key_of
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.target import parse_target
from tilewright.tuning.measurer import CLEAR_WIN, FIRST_LOOK, CandidateBuilder
from tilewright.tuning.runner import LocalRunner
from tilewright.tuning.search import HOPELESS
from tilewright.tuning.timing import Race

DEVICE = parse_target("cpu", threads=1)
MODELS = {"resnet50": 8, "minilm": 3, "mobilenetv2": 3, "resnet18": 2}  # and how many kernels of each
POOL, PASSES, TRIALS, REPLAYS = 64, 9, 25, 10
SHOWN = (1, 3, 5, 9, 13, 17, 25)
COLOURS = ("#999999", "#d95f02", "#1b9e77", "#3a5fcd")


def build(models):
    random, pools = Random(0), {}
    with closing(CandidateBuilder(DEVICE)) as builder:
        for name, count in MODELS.items():
            tasks = compilation_of(models / f"{name}.onnx", DEVICE, Options()).tasks
            tasks = [task for task in tasks if len(considered(task)) > POOL and task.key not in pools]
            for task in random.sample(tasks, min(count, len(tasks))):
                default, *others = considered(task)
                pool = [default, *sorted(random.sample(others, POOL - 1), key=lambda c: c.cycles)]
                built = builder.build(task, [candidate.choices for candidate in pool])
                kernels = [x.plan.kernel for x in built]
                pools[task.key] = {
                    "title": task.title,
                    "traits": task.traits,
                    "candidates": pool,
                    "constant": [[t in kernel.constants for t in kernel.inputs] for kernel in kernels],
                    "programs": [x.program for x in built],
                }
    return list(pools.values())


def considered(task):
    return [c for c in task.candidates if c.cycles <= HOPELESS * task.candidates[0].cycles]


def measure(pools):
    """Each candidate's time over the default's, from passes that are far apart and shuffled."""
    random, ratios = Random(0), np.ones((len(pools), POOL, PASSES))
    with closing(LocalRunner(DEVICE)) as rig:
        for turn, (number, pool) in itertools.product(range(PASSES), enumerate(pools)):
            for heat in np.array_split(random.sample(range(1, POOL), POOL - 1), POOL // (2 * HEAT)):
                entrants = ([pool[part][n] for n in (0, *heat)] for part in ("programs", "constant"))
                timings = rig.measure(Race(*entrants, 4 * DEVICE.l3, FIRST_LOOK))
                ratios[number, heat, turn] = [timing.ratio for timing in timings[1:]]
    return [
        {name: pool[name] for name in ("title", "traits", "candidates")}
        | {"seen": own[:, :2].mean(1).tolist(), "true": np.median(own[:, 2:], 1).tolist()}
        for pool, own in zip(pools, ratios)
    ]


class Pool(Task):
    """A task whose space is some of a pool."""

    work = schedule = candidates = None

    def __init__(self, pool, kept):
        self.key, self.traits, self.target = pool["title"], pool["traits"], DEVICE
        self.candidates = [Candidate(*pool["candidates"][n]) for n in kept]
        self.times = {
            key_of(c.choices): (pool["seen"][n], pool["true"][n]) for n, c in zip(kept, self.candidates)
        }


def searched(task, experience=None):
    """The records of the real search, which the pool answers."""
    progress = Progress(task, {})
    if experience:
        progress.search.correct(experience.correction(task))
        progress.search.seed(experience.seeds(task))
    while len(progress.trials) < TRIALS:
        progress.look_ahead()
        for choices in progress.take(HEAT):
            seconds = task.times[key_of(choices)][0]
            wins = not progress.best or seconds < CLEAR_WIN * progress.seconds
            progress.note(replace(task.record(choices), seconds=seconds, checked=wins))
    return progress.trials


def curve(task, order):
    """After each trial, the per cent by which the winner so far is slower than the pool's best."""
    least, best, found = min(true for _, true in task.times.values()), (np.inf, np.inf), []
    for choices in order[:TRIALS]:
        if (times := task.times[key_of(choices)])[0] < CLEAR_WIN * best[0]:
            best = times
        found.append(100 * (best[1] / least - 1))
    return found


def replay(pools):
    """For each search, its curves by replay and kernel. A replay leaves out a quarter of each pool."""
    curves = {}
    for seed in range(REPLAYS):
        random = Random(seed)
        tasks = [Pool(pool, [0, *sorted(random.sample(range(1, POOL), POOL * 3 // 4))]) for pool in pools]
        plain = {task: searched(task) for task in tasks}
        for task in tasks:
            experience = Experience(r for other in tasks if other is not task for r in plain[other])
            experience.refit()
            default, *ranked = (candidate.choices for candidate in task.candidates)
            for name, order in {
                "random": [default, *random.sample(ranked, len(ranked))],
                "analytic order": [default, *ranked],
                "search, no learned model": [record.choices for record in plain[task]],
                "search, learned model": [record.choices for record in searched(task, experience)],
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
    parts += [text(at(n, 0)[0], 268, n) for n in range(1, TRIALS + 1, HEAT)]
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
    parser.add_argument("work", type=Path, help="a folder for the pools")
    parser.add_argument("--until", choices=("built", "timed"), help="stop after this stage")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the curves in")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    built, timed = args.work / "built.pickle", args.work / "timed.json"
    if not (built.exists() or timed.exists()):
        built.write_bytes(pickle.dumps(build(args.models)))
    if not timed.exists() and args.until != "built":
        timed.write_text(json.dumps(measure(pickle.loads(built.read_bytes()))))
    if args.until:
        return
    curves = replay(json.loads(timed.read_text()))
    print(f"| Trials | {' | '.join(map(str, SHOWN))} | Mean | Learned is ahead by |")
    print("| --- |" + " --: |" * (len(SHOWN) + 2))
    for name, found in curves.items():
        cells = " | ".join(f"{found[..., n - 1].mean():.1f}" for n in SHOWN)
        lead = (found - curves["search, learned model"]).mean((0, 2))  # for each kernel
        error = lead.std(ddof=1) / np.sqrt(len(lead))
        print(f"| {name} | {cells} | {found.mean():.1f} | {lead.mean():.1f} ± {error:.1f} |")
    if args.chart:
        args.chart.write_text(chart({name: found.mean((0, 1)) for name, found in curves.items()}))


if __name__ == "__main__":
    main()
