"""A model as the whole programs that tuning's last races need."""

from dataclasses import replace

import numpy as np

from tilewright.compiler import Compilation
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import typical
from tilewright.runtime.program import RUN_NUMBER
from tilewright.select.task import Task
from tilewright.tuning.finals import Entry, Lineup, ModelRace


def model_race(compilation: Compilation) -> ModelRace:
    model, tasks = compilation.partition, compilation.tasks
    numbers = {group: number for number, group in enumerate(model.groups)}
    copies = {group.output: number for group, number in numbers.items() if not group.anchor}
    kernels: dict[Task, list[int]] = {task: [numbers[group] for group in task.groups] for task in tasks}
    conversions: dict[Task, list[int]] = {
        task: [copies[x] for group in task.groups for x in group.inputs if x in copies] for task in tasks
    }

    def build(lineup: Lineup) -> Entry:
        return Entry(compilation.link(compilation.lower(lineup)), kernels, conversions)

    # Integers are 1, which is valid as an index, a mask or a count.
    rng, shapes = np.random.default_rng(0), {x: [*map(typical, x.shape)] for x in model.graph.inputs}
    feeds = {
        x.name: np.asarray(rng.random(shape, np.float32) if x.dtype in FLOATS else np.ones(shape), x.dtype)
        for x, shape in shapes.items()
        if x.name != RUN_NUMBER
    }
    weights = {x: x.data.nbytes for group in model.groups for x in group.inputs if x.data is not None}
    race = ModelRace(build, feeds, sum(weights.values()))
    # A model with one main kernel is much as its trials were, so the time is better spent on those.
    return race if sum(task.uses for task in tasks) > 1 else replace(race, lineups=0)
