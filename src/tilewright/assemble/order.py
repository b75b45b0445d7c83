"""The order in which a graph's steps and effects run, and how long each value must stay in memory."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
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
            own = {s.group.output for s in self.steps} - {
                node.output for inner in graph.nested() if inner is not graph for node in inner.nodes
            }
        steps = deque(step for step in self.steps if step.group.output in own)
        missing = own | {value for region in graph.regions for value in region.outputs}
        effects = deque((effect, needs(effect)) for effect in graph.effects)
        checks = list(graph.checks)
        while True:
            yield from (check for check in checks if check.failed not in missing)
            checks = [check for check in checks if check.failed in missing]
            if effects and missing.isdisjoint(effects[0][1]):
                yield (effect := effects.popleft()[0])
                missing.difference_update(effect.outputs if isinstance(effect, Region) else ())
            elif steps:
                missing.discard(steps[0].group.output)
                yield steps.popleft()
            else:
                return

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
