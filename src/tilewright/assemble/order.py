"""The order in which a graph's steps and effects run, and how long each value must stay in memory."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.assemble.steps import Step
from tilewright.graph.graph import Check, Effect, Graph, Region, Value, needs

Action: TypeAlias = Step | Effect | Check


@dataclass(frozen=True)
class Order:
    """`steps` are those of all the graphs of a model."""

    steps: Sequence[Step]

    def of(self, graph: Graph) -> Iterator[Action]:
        """Each effect comes as soon as it can, which is before every step that was added after it."""
        own = {node.output for node in graph.nodes}
        if graph.parent is None:  # a pass may have given a step's output another type
            own = self._positions.keys() - {
                node.output for inner in graph.nested() if inner is not graph for node in inner.nodes
            }
        steps = deque(self.steps[n] for n in sorted(self._positions[x] for x in own if x in self._positions))
        missing = own | {value for region in graph.regions for value in region.outputs}
        effects = deque((effect, needs(effect)) for effect in graph.effects)
        waiting: dict[Value, list[Check]] = {}
        for check in graph.checks:
            waiting.setdefault(check.failed, []).append(check)
        yield from (check for check in graph.checks if check.failed not in missing)
        while True:
            if effects and missing.isdisjoint(effects[0][1]):
                yield (effect := effects.popleft()[0])
                made = effect.outputs if isinstance(effect, Region) else ()
            elif steps:
                made = (steps[0].group.output,)
                yield steps.popleft()
            else:
                return
            missing.difference_update(made)
            yield from (check for value in made for check in waiting.get(value, ()))

    @cached_property
    def _positions(self) -> dict[Value, int]:
        return {step.group.output: number for number, step in enumerate(self.steps)}

    def touches(self, graph: Graph) -> Iterator[list[Hashable]]:
        """What is in use at each moment. A step stands for its workspace."""
        for action in self.of(graph):
            if isinstance(action, Step):
                yield [*action.group.inputs, action.group.output, action]
            elif isinstance(action, Region):
                held: list[Value] = [*needs(action), *action.outputs]
                held += [value for body in action.bodies for value in body.inputs]
                yield [*held]
                for body in action.bodies:
                    yield from self.touches(body)
                yield [*held]
            else:
                yield [action.failed] if isinstance(action, Check) else [*needs(action)]
        yield [value for _, value in graph.outputs]


def passed_on(graph: Graph) -> list[Value]:
    """The values that the host writes, by copying: those that regions carry and give."""
    regions = [region for inner in graph.nested() for region in inner.regions]
    return [value for region in regions for value in (*region.outputs, *region.bodies[0].inputs)]
