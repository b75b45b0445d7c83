"""Just-in-time compiling: a model is compiled at first use, for the values or shapes of some inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from numpy.typing import NDArray

from tilewright.errors import InputError, ModelError, OpenInputsError
from tilewright.fork import new_lock
from tilewright.runtime import Engine, TensorSpec
from tilewright.runtime.containers import members
from tilewright.runtime.feeds import Shapes, check_names, typed_array
from tilewright.runtime.files import SourceFile
from tilewright.runtime.model import Buffers, Feeds, Outputs
from tilewright.runtime.program import ProfileHook

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
Compiler: TypeAlias = Callable[[Shapes, Arrays], Engine]  # from shapes and values

_MOST_KEPT = 16  # each holds its own copy of the weights


class JitEngine:
    """Keeps a compiled version for each of the latest shapes and values that it was run with.

    `needed` says which inputs the compiler asked for first. Given those, it may ask for more, by raising
    another `OpenInputsError`. The engine can be pickled if the compiler can.
    """

    sources: tuple[SourceFile, ...] = ()  # it is never saved
    where = "the device that it is compiled for"

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        compiler: Compiler,
        needed: OpenInputsError,
        threads: int,
    ) -> None:
        self.inputs, self.outputs, self.threads = tuple(inputs), tuple(outputs), threads
        self._compiler = compiler
        self._needed = needed.saying(str(needed))  # not the error itself, whose traceback holds the weights
        self._by_value, self._by_shape = needed.values, () if needed.only_ranks else needed.shapes
        self._by_rank = needed.shapes if needed.only_ranks else ()
        self._versions: dict[Hashable, Engine] = {}  # the latest to be used is the last
        self._choosing = new_lock()

    @property
    def program(self) -> NoReturn:
        raise self._needed.advising("compile and save")

    def run(self, feeds: Feeds, hook: ProfileHook | None = None, into: Buffers = None) -> Outputs:
        version, arrays = self._prepare(feeds)
        return version.run(arrays, hook, into)

    def time(self, feeds: Feeds, runs: int) -> list[float]:
        version, arrays = self._prepare(feeds)
        return version.time(arrays, runs)

    def __reduce__(self) -> tuple[object, ...]:
        """The versions stay behind, since each holds a copy of the weights."""
        return JitEngine, (self.inputs, self.outputs, self._compiler, self._needed, self.threads)

    def __str__(self) -> str:
        return "compiled at first use"

    def _prepare(self, feeds: Feeds) -> tuple[Engine, Feeds]:
        """The version for some feeds, and those of them that are not constants in it."""
        check_names(feeds, self.inputs)
        arrays = {
            spec.name: [typed_array(x, own.name, own.dtype) for x, own in members(feeds.get(spec.name), spec)]
            for spec in self.inputs
        }
        with self._choosing:
            version = self._version(arrays)
        fed = {x.name: arrays[x.name][0] if x.kind == "tensor" else feeds.get(x.name) for x in version.inputs}
        return version, fed

    def _version(self, arrays: Mapping[str, Sequence[NDArray[Any]]]) -> Engine:
        """`arrays` has the tensors of each input, which are one unless it is a sequence or an optional."""
        values = {name: arrays[name][0].copy() for name in self._by_value}
        shapes: dict[str, tuple[int | None, ...]] = {
            name: (None,) * (arrays[name][0].ndim if arrays[name] else 1) for name in self._by_rank
        }
        shapes |= {name: arrays[name][0].shape for name in self._by_shape}
        shapes = {name: shape for name, shape in shapes.items() if name not in values}
        key = (*((name, x.shape, x.tobytes()) for name, x in values.items()), *shapes.items())
        try:
            version = self._versions.pop(key, None) or self._compiler(shapes, values)
        except OpenInputsError as more:
            if {*more.values} <= {*self._by_value} and {*more.shapes} <= {*self._by_shape}:
                raise
            self._by_value = tuple(dict.fromkeys((*self._by_value, *more.values)))
            self._by_shape = tuple(dict.fromkeys((*self._by_shape, *more.shapes)))
            return self._version(arrays)
        except ModelError as error:
            given = [f"{name!r} = {x.tolist()}" for name, x in values.items()]
            given += [f"{name!r} of shape {list(x.shape)}" for name in shapes for x in arrays[name][:1]]
            given += [
                f"nothing in {name!r}, so its rank is taken as 1" for name in shapes if not arrays[name]
            ]
            raise InputError(f"with {', '.join(given)}: {error}") from None
        self._versions[key] = version
        if len(self._versions) > _MOST_KEPT:
            del self._versions[next(iter(self._versions))]
        return version
