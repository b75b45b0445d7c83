"""A model that is compiled at first use, for the values or the shapes of some of its inputs."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike, NDArray

from tilewright.errors import InputError, ModelError, OpenInputsError
from tilewright.fork import new_lock
from tilewright.frontend import Port
from tilewright.runtime import Model, TensorSpec
from tilewright.runtime.feeds import check_names, typed_array

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
Compiler: TypeAlias = Callable[[Mapping[str, tuple[int, ...]], Arrays], Model]  # from shapes and values

_MOST_KEPT = 16  # each holds its own copy of the weights


class SpecialisingModel(Model):
    """`needed` is what the compiler asked for first. Given that, it may ask for more."""

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        compiler: Compiler,
        needed: OpenInputsError,
        threads: int,
    ) -> None:
        self._ports, self._sources = (inputs, outputs), ()  # it is never saved
        self._specs = tuple(x.spec for x in inputs), tuple(x.spec for x in outputs)
        self._compiler, self._threads = compiler, threads
        self._by_value, self._by_shape, self._reason = needed.values, needed.shapes, str(needed)
        self._versions: dict[Hashable, Model] = {}  # the latest to be used is the last
        self._choosing = new_lock()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._specs[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._specs[1]

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        check_names(feeds, inputs := self.inputs)
        arrays = {spec.name: typed_array(feeds[spec.name], spec.name, spec.dtype) for spec in inputs}
        with self._choosing:
            model = self._version(arrays)
        return model.run({spec.name: arrays[spec.name] for spec in model.inputs})

    def save(self, path: str | os.PathLike[str]) -> None:
        raise OpenInputsError(self._reason, self._by_value, self._by_shape).advising("compile and save")

    def __reduce__(self) -> tuple[object, ...]:
        """The versions stay behind, since each holds a copy of the weights."""
        needed = OpenInputsError(self._reason, self._by_value, self._by_shape)
        return SpecialisingModel, (*self._ports, self._compiler, needed, self._threads)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), compiled at first use>"

    def _version(self, arrays: Arrays) -> Model:
        values = {name: arrays[name].copy() for name in self._by_value}
        shapes = {name: arrays[name].shape for name in self._by_shape if name not in values}
        key = (*((name, x.shape, x.tobytes()) for name, x in values.items()), *shapes.items())
        try:
            model = self._versions.pop(key, None) or self._compiler(shapes, values)
        except OpenInputsError as more:
            if {*more.values} <= {*self._by_value} and {*more.shapes} <= {*self._by_shape}:
                raise
            self._by_value = tuple(dict.fromkeys((*self._by_value, *more.values)))
            self._by_shape = tuple(dict.fromkeys((*self._by_shape, *more.shapes)))
            return self._version(arrays)
        except ModelError as error:
            given = [f"{name!r} = {x.tolist()}" for name, x in values.items()]
            given += [f"{name!r} of shape {list(shape)}" for name, shape in shapes.items()]
            raise InputError(f"with {', '.join(given)}: {error}") from None
        self._versions[key] = model
        if len(self._versions) > _MOST_KEPT:
            del self._versions[next(iter(self._versions))]
        return model
