"""A built kernel, and how a call's arrays are checked against its tensors and give its symbolic sizes."""

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends import compile_kernel
from tilewright.codegen import RunnableCode
from tilewright.errors import InputError, UnsupportedError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, Var, index, resolve
from tilewright.ir.node import substitute
from tilewright.ir.stage import Kernel, Tensor
from tilewright.runtime import Executable, TensorSpec, write_program
from tilewright.runtime.feeds import Shaped, unknown_name
from tilewright.runtime.files import SourceFile
from tilewright.runtime.gpu.executable import GpuExecutable, Place, Resized
from tilewright.runtime.gpu.executable import Tensor as Argument
from tilewright.runtime.gpu.tensors import DeviceTensor, GpuId, borrowed, gpu_of, stream_number
from tilewright.runtime.memory import new_array
from tilewright.runtime.model import AnyProgram
from tilewright.schedule import Schedule
from tilewright.target import Device

_SHAPES_KEPT = 32
_TIMED_SECONDS = 0.05  # in each repeat, unless the number of calls is given
_MOST_LAUNCHES = 1000  # in one repeat, likewise: a GPU has them all queued at once


def as_array(value: Any, tensor: Tensor) -> NDArray[Any]:
    """A view of the caller's memory, whatever its strides."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"cannot use {tensor.name!r} as an array in CPU memory: {error}") from error
    elif not tensor.shape and isinstance(value, float if tensor.dtype in FLOATS else int):
        array = np.asarray(value).astype(tensor.dtype)
        if tensor.dtype not in FLOATS and array.item() != value:
            raise InputError(f"{tensor.name!r} is {tensor.dtype}, which cannot hold {value}.")
    else:
        raise InputError(
            f"{tensor.name!r} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}. "
            f"Make one with numpy.array(..., dtype={tensor.dtype!r})."
        )
    return _of_type(array, tensor)


def as_argument(value: Any, tensor: Tensor, gpu: GpuId | None, stream: int | None) -> Argument:
    """As `as_array`, but a kernel for a GPU also takes a tensor that is there."""
    if not (gpu and gpu_of(value)):
        return as_array(value, tensor)
    return _of_type(borrowed(value, gpu, stream, repr(tensor.name)), tensor)


def _of_type(array: Shaped, tensor: Tensor) -> Shaped:
    if array.dtype != np.dtype(tensor.dtype):
        raise InputError(f"{tensor.name!r} must be {tensor.dtype}, not {array.dtype}. Convert it first.")
    return array


def find_sizes(
    kernel: Kernel, shapes: Mapping[Tensor, Sequence[int]], default: int | None = None
) -> dict[Var, int]:
    """The value of each symbolic size, which must agree with every one of the shapes."""
    sizes: dict[Var, int] = {}
    sources: dict[Var, str] = {}
    dimensions = [
        (t.name, index(n), given) for t, shape in shapes.items() for n, given in zip(t.shape, shape)
    ]
    for _ in kernel.sizes:  # a round finds at least one more size, if any can be found
        for name, extent, given in dimensions:
            rest = substitute(extent, {var: index(n) for var, n in sizes.items()})
            assert isinstance(rest, Index)
            match list(rest.terms.items()):
                case [(Var() as var, scale)]:
                    sizes[var], sources[var] = (given - rest.offset) // scale, name
                    if sizes[var] < 1:
                        raise InputError(
                            f"{name!r} makes {var} = {sizes[var]}, but a symbolic size is at least 1."
                        )
    for var in kernel.sizes:
        if var not in sizes:
            if default is None:
                raise InputError(
                    f"no input's shape gives the size {var}. Pass `out=` with a shape that does."
                )
            sizes[var] = default
    for tensor, shape in shapes.items():
        if tuple(shape) != shape_of(tensor, sizes):
            used = [v for v in sources if any(v in index(n).free for n in tensor.shape)]
            where = "".join(f", and {sources[v]!r} makes {v} = {sizes[v]}" for v in used)
            raise InputError(
                f"{tensor.name!r} has the shape {tuple(shape)}, but must be {tensor.shape}{where}."
            )
    return sizes


def check_not_negative(kernel: Kernel, sizes: Mapping[Var, int]) -> None:
    for tensor in (*kernel.inputs, *kernel.outputs):
        if min(shape := shape_of(tensor, sizes), default=0) < 0:
            raise InputError(f"the inputs are too small: {tensor.name!r} would have the shape {shape}.")


def shape_of(tensor: Tensor, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else resolve(n, sizes) for n in tensor.shape)


def given_shapes(
    tensors: Sequence[Tensor], shapes: Mapping[str, Any] | None, noun: str, wanted: str
) -> dict[Tensor, Sequence[int]]:
    """A user's `input_shapes`, by tensor. An error calls a tensor a `noun`, and a shape what is `wanted`."""
    named, shapes = {tensor.name: tensor for tensor in tensors}, shapes or {}
    for name, shape in shapes.items():
        if name not in named:
            raise unknown_name(noun, name, named, owner="kernel")
        if not isinstance(shape, list | tuple) or not all(isinstance(n, int) for n in shape):
            raise InputError(
                f"input_shapes maps {noun}s ({', '.join(named)}) to {wanted}, not {name!r} to {shape!r}."
            )
    return {named[name]: shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class _Call:
    executable: Executable | Resized
    inputs: list[Any]  # as the kernel is given them
    outputs: list[Any]
    wanted: list[Any]  # where the caller wants the outputs


class Function:
    """Native code for a tensor expression. It is safe to call from several threads.

    A GPU is opened at the first call, and a call copies whatever is not on it to it and back.
    """

    def __init__(self, schedule: Schedule, target: Device, sources: tuple[SourceFile, ...] = ()) -> None:
        self._sources = sources
        self._schedule, self._kernel, self._target = copy.copy(schedule), schedule.plan.kernel, target
        self._native = compile_kernel(schedule.plan, target, cache=True)
        self._gpu = None if target.kind == "cpu" else GpuId(target.kind, target.index)
        self._native.build()
        # Not a method's cache, which would hold `self` in a cycle, and its threads with it.
        self._load = functools.lru_cache(_SHAPES_KEPT)(_Loader(self._native, self._kernel))

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._kernel.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._kernel.outputs

    @property
    def schedule(self) -> Schedule:
        """A copy of the schedule that was built. It prints as Python that replays it."""
        return copy.copy(self._schedule)

    def __call__(self, *inputs: Any, out: Any = None, stream: object = None) -> Any:
        """The output as a NumPy array, or a tuple of them. `out` gives an array, or a list, to write into.

        If an input is on the kernel's GPU, so are new outputs. A `stream` is as in `Model.run`.
        """
        handle = None if stream is None else stream_number(stream, self._target.kind)
        call = self._prepare(inputs, out, handle)
        if isinstance(call.executable, Resized):
            results = call.executable.run(call.inputs, call.outputs, handle)
            if out is None:
                return results[0] if len(results) == 1 else tuple(results)
        else:
            call.executable.run(call.inputs, call.outputs)
        for wanted, written in zip(call.wanted, call.outputs):
            if wanted is not written:
                wanted[...] = written
        results = call.wanted
        if self._gpu:  # a device tensor comes back as the caller's own object
            results = [own if isinstance(x, DeviceTensor) else x for x, own in zip(results, _listed(out))]
        return results[0] if len(results) == 1 else tuple(results)

    def time(self, *inputs: Any, out: Any = None, number: int | None = None, repeat: int = 5) -> list[float]:
        """The seconds that a call takes, as the mean of `number` calls, measured `repeat` times.

        A GPU's kernels are timed by its own clock, without the copies.
        """
        if not all(isinstance(n, int) and n > 0 for n in (1 if number is None else number, repeat)):
            raise InputError(
                f"number and repeat must be whole numbers above 0, not {number!r} and {repeat!r}."
            )
        call = self._prepare(inputs, out, None)
        mean = call.executable.timer(call.inputs, call.outputs)
        enough = number or max(1, round(_TIMED_SECONDS / max(mean(1), 1e-9)))
        count = number or (min(enough, _MOST_LAUNCHES) if self._gpu else enough)
        return [mean(count) for _ in range(repeat)]

    def source(self, form: str | None = None) -> str:
        """The kernel as "loops", "llvm" or "asm"; for a GPU also its "source", and CUDA's "ptx".

        The default is a GPU's source, and a CPU's loops.
        """
        form = form or ("source" if self._gpu else "loops")
        if form not in self._native.forms:
            raise InputError(
                f"there is no source form {form!r}. Choose from: {', '.join(self._native.forms)}."
            )
        return self._native.source(form)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tw` file, which `load` opens as a Model with the tensors' names."""
        if symbols := self._kernel.sizes:
            raise InputError(f"a .tw file has fixed shapes, but {symbols[0]} is symbolic. Build at one size.")
        write_program(program_at(self, {}), path, self._sources)

    def _prepare(self, inputs: Sequence[Any], out: Any, stream: int | None) -> _Call:
        given = _listed(out)
        if len(inputs) != len(self.inputs) or (out is not None and len(given) != len(self.outputs)):
            raise InputError(
                f"the kernel takes the inputs ({', '.join(t.name for t in self.inputs)}), and may get "
                f"out=[{', '.join(t.name for t in self.outputs)}]. "
                f"It got {len(inputs)} inputs and {len(given)} arrays in `out`."
            )
        tensors, gpu = (*self.inputs, *self.outputs), self._gpu
        arrays = [as_argument(x, t, gpu, stream) for x, t in zip((*inputs, *given), tensors)]
        executable, shapes = self._load(tuple(array.shape for array in arrays))
        used = [a if isinstance(a, DeviceTensor) or _is_dense(a) else a.copy() for a in arrays[: len(inputs)]]
        stay = gpu and (stream is not None or any(isinstance(a, DeviceTensor) for a in used))
        if stay and not given:
            return _Call(executable, used, [Place.DEVICE] * len(shapes), [])
        wanted = arrays[len(inputs) :] or [
            new_array(shape, t.dtype) for shape, t in zip(shapes, self.outputs)
        ]
        for array, tensor in zip(wanted, self.outputs):
            if isinstance(array, DeviceTensor):
                used.append(array)
                continue
            if not array.flags.writeable:
                raise InputError(f"the array for {tensor.name!r} is read-only. Pass one that can be written.")
            # Generated code assumes that an output overlaps nothing.
            others = (x for x in used if isinstance(x, np.ndarray))
            direct = not given or (
                _is_dense(array) and not any(np.may_share_memory(array, x) for x in others)
            )
            used.append(array if direct else new_array(array.shape, tensor.dtype))
        return _Call(executable, used[: len(inputs)], used[len(inputs) :], wanted)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in side)
            for side in (self.inputs, self.outputs)
        )
        return f"<Function ({inputs}) -> ({outputs})>"


def code_of(function: Function) -> RunnableCode:
    """For the rest of Tilewright. It is no attribute, since all of those are promised to users."""
    return function._native


def program_at(function: Function, sizes: Mapping[Var, int]) -> AnyProgram:
    """With the tensors' own names and shapes."""
    names = function.schedule.plan.names
    inputs, outputs = (
        tuple(TensorSpec(names[t], shape_of(t, sizes), t.dtype) for t in tensors)
        for tensors in (function.inputs, function.outputs)
    )
    return replace(code_of(function).program(sizes), inputs=inputs, outputs=outputs)


class _Loader:
    """Gives the code for arguments of some shapes, and the shapes of its outputs."""

    def __init__(self, code: RunnableCode, kernel: Kernel) -> None:
        self._code, self._kernel = code, kernel
        self._on_gpu: GpuExecutable | None = None  # one for all shapes

    def __call__(
        self, shapes: tuple[tuple[int, ...], ...]
    ) -> tuple[Executable | Resized, list[tuple[int, ...]]]:
        kernel = self._kernel
        sizes = find_sizes(kernel, dict(zip((*kernel.inputs, *kernel.outputs), shapes)))
        check_not_negative(kernel, sizes)
        program, found = self._code.program(sizes), [shape_of(tensor, sizes) for tensor in kernel.outputs]
        if program.kind == "cpu":
            if not isinstance(executable := program.engine().open(), Executable):
                raise UnsupportedError(
                    f"a kernel for {program.arch} can only be read. To run it, build it for 'cpu'."
                )
            return executable, found
        outputs = tuple(replace(spec, shape=shape) for spec, shape in zip(program.outputs, found))
        self._on_gpu = self._on_gpu or GpuExecutable(program)
        return Resized(self._on_gpu, replace(program, outputs=outputs)), found


def _listed(out: Any) -> list[Any]:
    return [] if out is None else list(out) if isinstance(out, list | tuple) else [out]


def _is_dense(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.flags.aligned
