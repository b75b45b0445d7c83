"""What the compiler hands to a GPU's runtime: kernels, buffers, and a script that launches the kernels.

Each buffer is an allocation of its own, aligned to 16 bytes or more, and is passed whole. A kernel takes
its buffers and then its sizes as 64-bit integers. In Metal, each of those has the next buffer index.

The script is the host's part of a run, as plain JSON. With fixed shapes, it is just a list of launches.

    statement  ["let", name, formula]      ["if", formula, script, script]      ["while", formula, script]
               ["fail", k]                 ends the run with `refusals[k - 1]`
               ["reserve", buffer, bytes]  makes a buffer at least that long, and keeps what it holds
               ["launch", template, x, y, z, sizes...]    does nothing if the grid is empty
    formula    a number, a name, ["sum", offset, scale, formula, ...], ["read", type, buffer, position],
               or [operation, type, formulas...], whose type is NumPy's or "size" for exact integers

A negative template counts from the end. The caller names the inputs' symbolic dimensions `exchanged(0)` and
on, and finds the outputs' after them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime.files import SourceFile
from tilewright.runtime.program import KernelSpec, TensorSpec

if TYPE_CHECKING:
    from tilewright.runtime.gpu.engine import GpuEngine

GpuKind: TypeAlias = Literal["cuda", "rocm", "metal", "opencl", "webgpu"]
Triple: TypeAlias = tuple[int, int, int]  # x, y, z
Script: TypeAlias = list[Any]


@dataclass(frozen=True)
class GpuKernel:
    name: str
    image: bytes = field(repr=False)  # a cubin, an HSACO, or the source in Metal, OpenCL C or WGSL
    threads: Triple  # in a block
    shared_bytes: int  # CUDA is told this at each launch; the other dialects declare it
    warp: int = 0  # how many neighbouring threads it needs to be in one warp
    overlaps: bool = False  # it waits for the launch before it by itself, so CUDA may start it early


@dataclass(frozen=True)
class LaunchTemplate:
    """A kernel on some buffers. The script gives the grid and the sizes."""

    kernel: int
    buffers: tuple[int, ...]  # one may appear twice, but then it is only read
    size_count: int

    def launch(self, grid: Triple, sizes: Iterable[int]) -> "Launch":
        return Launch(self.kernel, grid, self.buffers, tuple(sizes))


@dataclass(frozen=True)
class Launch:
    kernel: int
    grid: Triple  # in blocks, each at least 1
    buffers: tuple[int, ...]
    sizes: tuple[int, ...] = ()

    @property
    def template(self) -> LaunchTemplate:
        return LaunchTemplate(self.kernel, self.buffers, len(self.sizes))


def script_of(launches: Iterable[Launch]) -> Script:
    """Makes each launch once, if the program's templates are theirs in the same order."""
    return [["launch", k, *launch.grid, *launch.sizes] for k, launch in enumerate(launches)]


@dataclass(frozen=True)
class GpuKernelCall:
    """One of a model's kernels, for a profile."""

    spec: KernelSpec
    launches: tuple[int, ...]  # the numbers of their templates
    work: tuple[Any, ...]  # its operations, bytes of weights and other bytes, as a script's formulas


@dataclass(frozen=True, eq=False)
class GpuProgram:
    """A model compiled for a GPU, as plain data.

    Buffers are numbered: the inputs, the outputs, the constants, and then the temporaries. A run fails
    with the first of `failures` whose buffer starts with a byte that is not 0. Kernels stay inside their
    buffers whatever the data, so that is looked at only after the last launch.
    """

    kind: GpuKind
    arch: str  # that the images were built for, such as sm_90a or gfx906; empty where they are source
    kernels: tuple[GpuKernel, ...]
    templates: tuple[LaunchTemplate, ...]
    script: Script = field(repr=False)
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # names may repeat
    constants: NDArray[np.uint8] = field(repr=False)
    constant_spans: tuple[tuple[int, int], ...]  # each constant buffer's (offset, bytes) in `constants`
    temporaries: tuple[int, ...]  # bytes; each starts a run holding anything. Any buffer may have 0.
    failures: tuple[tuple[int, str], ...] = ()  # (buffer, message)
    needs_float64: bool = False
    device: int = 0  # the ordinal to run on, among the devices of its kind
    refusals: tuple[str, ...] = ()  # why the script fails
    steps: tuple[GpuKernelCall, ...] | None = field(default=None, repr=False)
    language: str = field(default="", repr=False)  # as in `Program`
    state_slots: tuple[int, ...] = ()  # where each cache starts in a decoder's state, for each row of that

    @property
    def least_bytes(self) -> list[int]:
        """Of each buffer. The script reserves more for those with dynamic shapes."""
        tensors = [
            0 if spec.symbolic_dims else math.prod(spec.shape_with()) * np.dtype(spec.dtype).itemsize
            for spec in (*self.inputs, *self.outputs)
        ]
        return [*tensors, *(nbytes for _, nbytes in self.constant_spans), *self.temporaries]

    @property
    def fixed_launches(self) -> tuple[Launch, ...] | None:
        """The launches of every run, if the script does nothing but list them."""
        if not all(map(_is_fixed, self.script)):
            return None
        return tuple(launch for _, launch in self._certain_launches())

    @property
    def least_launches(self) -> list[Launch]:
        """One for each template: the one that every run makes, or else a single block."""
        found = [x.launch((1, 1, 1), [0] * x.size_count) for x in self.templates]
        for template, launch in self._certain_launches():
            found[template] = launch
        return found

    def _certain_launches(self) -> Iterator[tuple[int, Launch]]:
        for _, template, x, y, z, *sizes in filter(_is_fixed, self.script):
            if min(x, y, z) > 0:
                yield template, self.templates[template].launch((x, y, z), sizes)

    # The rest is as in `Program`.

    @property
    def arena_bytes(self) -> int:
        return sum(self.temporaries)

    @property
    def images(self) -> tuple[bytes, ...]:
        return tuple(kernel.image for kernel in self.kernels)

    @property
    def kernel_specs(self) -> tuple[KernelSpec, ...] | None:
        return None if self.steps is None else tuple(step.spec for step in self.steps)

    def same_code(self, other: object) -> bool:
        if not isinstance(other, GpuProgram):
            return False
        return (self.kernels, self.templates, self.script) == (other.kernels, other.templates, other.script)

    def on_device(self, ordinal: int) -> "GpuProgram":
        return replace(self, device=ordinal)

    def realigned(self) -> "GpuProgram":
        return self  # the constants are copied to the device

    def engine(self, threads: int | None = None, sources: tuple[SourceFile, ...] = ()) -> "GpuEngine":
        from tilewright.runtime.gpu.engine import GpuEngine  # which imports this module

        return GpuEngine(self, threads, sources)


def _is_fixed(statement: list[Any]) -> bool:
    """Whether it is a launch whose grid and sizes are numbers."""
    return statement[0] == "launch" and not any(isinstance(x, str | list) for x in statement[1:])


# The interpreter of scripts. `deploy/gpu_engine.py` prints them as C instead.

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    **{"mul": operator.mul, "min": min, "max": max},
    **{"div": lambda a, b: a // max(b, 1), "mod": lambda a, b: a % max(b, 1)},
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "exp", "log", "mod")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.minimum, "max": np.maximum, "round": np.rint, "pow": np.power, "cast": lambda x: x},
    "div": lambda a, b: a // b if a.dtype.kind in "iu" else a / b,
    "select": lambda condition, a, b: a if condition else b,
}


class ScriptHost(Protocol):
    def reserve(self, buffer: int, nbytes: int) -> None: ...

    def launch(self, *step: int) -> None:
        """A template, a grid and sizes."""

    def read(self, dtype: str, buffer: int, position: int) -> Any: ...


def exchanged(position: int) -> str:
    return f"size{position}"


def interned(script: Script) -> Script:
    """With equal formulas as one object, so that an interpreter works each out once for all the layers."""
    known: dict[tuple[object, ...], Script] = {}

    def one(item: Script) -> Script:
        parts = [one(x) if isinstance(x, list) else x for x in item]
        return known.setdefault(tuple([id(x) if isinstance(x, list) else repr(x) for x in parts]), parts)

    return one(script)


class Interpreter:
    def __init__(self, device: ScriptHost, sizes: list[int]) -> None:
        self.device, self.names = device, {exchanged(k): n for k, n in enumerate(sizes)}
        self._known: dict[int, Any] = {}  # formulas' values by identity, until a name is set or data is read

    def run(self, script: Script) -> int:
        """0, or the number of a refusal."""
        value, device = self.value, self.device
        for statement in script:
            status = 0
            match statement[0]:
                case "launch":
                    device.launch(*[x if type(x) is int else value(x) for x in statement[1:]])
                case "if":
                    status = self.run(statement[2] if value(statement[1]) else statement[3])
                case "reserve":
                    device.reserve(statement[1], value(statement[2]))
                case "let":
                    self.names[statement[1]], self._known = int(value(statement[2])), {}
                case "while":
                    while not status and value(statement[1]):
                        status = self.run(statement[2])
                case "fail":
                    status = statement[1]
            if status:
                return status
        return 0

    def value(self, formula: Any) -> Any:
        if not isinstance(formula, list):
            return self.names[formula] if isinstance(formula, str) else formula
        known = self._known  # a read replaces it, so that no formula around the read is kept
        if (found := known.get(id(formula))) is None:
            found = known[id(formula)] = self._computed(formula)
        return found

    def _computed(self, formula: Script) -> Any:
        name, kind, *parts = formula
        if name == "sum":
            return kind + sum(scale * self.value(part) for scale, part in zip(parts[::2], parts[1::2]))
        values = map(self.value, parts)
        if kind == "size":
            return functools.reduce(_ON_SIZES[name], values)
        if name == "read":
            self._known = {}
            return self.device.read(kind, *values)
        with np.errstate(all="ignore"):
            return _as_type(OPERATIONS[name](*map(_number, values)), kind)


def _number(value: Any) -> Any:
    """A size wraps when it meets the machine's arithmetic."""
    return np.uint64(value % 2**64).astype(np.int64) if type(value) is int else np.asarray(value)[()]


def _as_type(value: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind in "iu" and value.dtype.kind not in "iub":
        limits = np.iinfo(dtype)
        saturated = 0 if value != value else int(min(max(float(value), limits.min), limits.max))
        return np.dtype(dtype).type(saturated)
    return value.astype(dtype)
