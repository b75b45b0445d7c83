"""One of PyTorch's graphs, compiled for each set of weights that it is called with.

PyTorch uses one graph for all instances of a class, and for the repeated blocks of a model.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tilewright import driver
from tilewright.compat.pytorch.devices import Placement, as_feed
from tilewright.compat.pytorch.views import separate_views
from tilewright.compat.pytorch.weights import Watch, watch_of
from tilewright.fork import new_lock
from tilewright.frontend.pytorch.aten import Number, Ref, TensorType
from tilewright.frontend.pytorch.capture import as_array, captured
from tilewright.frontend.pytorch.model import AtenModel
from tilewright.runtime import Engine, engine_of
from tilewright.runtime.model import LocalEngine, RunCounter

_Key: TypeAlias = tuple[tuple[int, int], ...]  # where each weight lies: its storage, and its offset in that

_FEW_CALLS = 3  # a weight that twice changes within so few is an input from then on


@dataclass(frozen=True)
class _Version:
    engine: Engine
    fed: Sequence[int]  # the positions of the arguments that it takes
    held: Sequence[tuple[int, Watch, int]]  # and of its weights, each with the generation that was compiled

    def changes(self, arguments: Sequence[Any]) -> list[int]:
        return [n for n, watch, seen in self.held if watch.generation(arguments[n]) != seen]


class CompiledGraph:
    def __init__(self, module: Any, weights: Collection[int], options: Mapping[str, Any]) -> None:
        """`weights` are the positions of the parameters and the buffers that the graph does not change."""
        self._results = separate_views(module)
        graph, self._placement = captured(module), Placement(module)
        self._graph, self._names, self._kinds = graph, list(graph.inputs), list(graph.inputs.values())
        self._weights = sorted(n for n in weights if _has_fixed_shape(self._kinds[n]))
        self._computes = any(isinstance(x, Ref | Number) for x in graph.outputs)
        self._options = {**self._placement.options(), **options}
        self._draws = any(call.operator.startswith("rand") for call in graph.calls)
        self._versions: dict[_Key, _Version] = {}
        self._latest: _Key = ()  # that was compiled
        self._calls, self._quick_changes = 0, Counter[int]()  # calls since then, and changes by position
        self._choosing = new_lock()

    def __call__(self, *arguments: Any) -> list[Any]:
        known = [*arguments, *(self._run(arguments) if self._computes else self._graph.outputs)]
        return [known[x] if isinstance(x, int) else x.of(known) for x in self._results]

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        with self._choosing:
            version = self._version(arguments)
        if self._draws and isinstance(version.engine, LocalEngine):  # so that torch.manual_seed decides
            version.engine.runs = RunCounter(int(torch.randint(2**62, ())))
        feeds = {self._names[n]: as_feed(arguments[n], self._kinds[n]) for n in version.fed}
        results = self._placement.run(version.engine, feeds)
        return [
            self._placement.returned(results.get(str(n)), n, x) for n, x in enumerate(self._graph.outputs)
        ]

    def _version(self, arguments: Sequence[Any]) -> _Version:
        self._calls += 1
        version = self._versions.get(key := self._key(arguments))
        changed = version.changes(arguments) if version else self._replaced(arguments, key)
        if version and not changed:
            return version
        self._quick_changes = (
            self._quick_changes + Counter(changed) if self._calls <= _FEW_CALLS else Counter()
        )
        if restless := {n for n in changed if self._quick_changes[n] > 1}:
            self._weights = [n for n in self._weights if n not in restless]
            self._versions.clear()
            key = self._key(arguments)
        if not self._versions.pop(key, None):
            for n in self._weights:  # since another storage may then take its address
                weakref.finalize(
                    arguments[n].untyped_storage(), _forget, weakref.ref(self), key
                ).atexit = False
        version = self._versions[key] = self._compile(arguments)
        self._latest, self._calls = key, 0
        return version

    def _key(self, arguments: Sequence[Any]) -> _Key:
        storage_of = torch._C._storage_id
        return tuple([(storage_of(arguments[n]), arguments[n].storage_offset()) for n in self._weights])

    def _replaced(self, arguments: Sequence[Any], key: _Key) -> list[int]:
        """The weights that were assigned anew, unless these are another module's."""
        others = [n for n, old, new in zip(self._weights, self._latest, key) if old != new]
        own, whole = (sum(arguments[n].nbytes for n in listed) for listed in (others, self._weights))
        return others if self._latest not in self._versions or 2 * own < whole else []

    def _compile(self, arguments: Sequence[Any]) -> _Version:
        sizes = {n for kind in self._kinds if isinstance(kind, TensorType) for n in kind.dims}
        fed = [n for n, kind in enumerate(self._kinds) if n not in self._weights and _is_news(kind, sizes)]
        watches = {n: watch_of(arguments[n]) for n in self._weights}
        held = [(n, watch, watch.generation(arguments[n])) for n, watch in watches.items()]
        source = AtenModel(
            self._graph,
            inputs={self._names[n]: self._names[n] for n in fed},
            weights={self._names[n]: as_array(arguments[n]) for n in self._weights},
            outputs={n: str(n) for n, x in enumerate(self._graph.outputs) if isinstance(x, Ref | Number)},
            in_memory_order=True,
        )
        return _Version(engine_of(driver.compile(source, **self._options)), fed, held)


def _is_news(kind: TensorType | Number | None, sizes: Collection[object]) -> bool:
    """Whether an argument says more than the tensors' sizes do."""
    if isinstance(kind, Number):
        return bool(kind.formula.free_symbols) and kind.formula not in sizes
    return kind is not None


def _forget(owner: "weakref.ref[CompiledGraph]", key: _Key) -> None:
    if graph := owner():
        graph._versions.pop(key, None)


def _has_fixed_shape(kind: TensorType | Number | None) -> bool:
    return isinstance(kind, TensorType) and all(isinstance(n, int) for n in kind.dims)
