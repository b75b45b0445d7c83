"""`tvm.runtime`: built kernels, called as TVM calls them, with the outputs among the arguments."""

from __future__ import annotations

import math
import os
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compat.tvm import nd
from tilewright.compat.tvm.expression import Var
from tilewright.compat.tvm.function import Parameter
from tilewright.compat.tvm.gaps import absent, also_at, lacking, warn_unused
from tilewright.compat.tvm.nd import Device, NDArray, cpu, device
from tilewright.compat.tvm.tensor import Tensor
from tilewright.errors import InputError, UnsupportedError
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.twfile import read_program, write_program

__all__ = ["Device", "Module", "NDArray", "cpu", "device", "load_module", "ndarray"]

_FORMS = {"ll": "llvm", "s": "asm", **dict.fromkeys(("cu", "cl", "hip", "metal"), "source")}


class BenchmarkResult:
    """Seconds for one call."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(results), statistics.median(results)
        self.min, self.max, self.std = min(results), max(results), statistics.pstdev(results)

    def __repr__(self) -> str:
        figures = ("mean", "median", "max", "min", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in figures)


class BuiltFunction:
    def __init__(self, native: tw.Function, params: Sequence[Parameter], where: Device) -> None:
        self.native, self._params, self.device = native, params, where

    def __call__(self, *args: Any) -> None:
        inputs, outputs = self._by_role(args)
        self.native(*inputs, out=outputs)

    def time(self, args: Sequence[Any], number: int, repeat: int) -> list[float]:
        inputs, outputs = self._by_role(args)
        return self.native.time(*inputs, out=outputs, number=number, repeat=repeat)

    def save(self, path: str | os.PathLike[str]) -> None:
        """A `.tw` file lists inputs apart from outputs, so each name gets its argument's position."""
        if not all(isinstance(parameter, Tensor) for parameter in self._params):
            raise UnsupportedError(
                "a kernel with a te.var() argument cannot be saved. Pass a tensor instead."
            )
        self.native.save(path)
        program = read_program(path)
        computed = [isinstance(p, Tensor) and p.native.stage is not None for p in self._params]
        positions = iter(sorted(range(len(computed)), key=computed.__getitem__))
        inputs, outputs = (
            tuple(replace(spec, name=f"{next(positions)}:{spec.name}") for spec in specs)
            for specs in (program.inputs, program.outputs)
        )
        write_program(replace(program, inputs=inputs, outputs=outputs), path)

    def _by_role(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        arrays = _unwrapped(args, [parameter.name for parameter in self._params], self.device)
        inputs, outputs = list[Any](), list[Any]()
        for parameter, array in zip(self._params, arrays):
            if isinstance(parameter, Tensor):
                side = outputs if parameter.native.stage else inputs
                side.append(array)
            elif parameter.scalar:
                inputs.append(np.array(array, parameter.dtype))
            else:
                self._check_size(parameter, array, arrays)
        return inputs, outputs

    def _check_size(self, size: Var, value: int, arrays: Sequence[Any]) -> None:
        for parameter, array in zip(self._params, arrays):
            extents = zip(parameter.shape, array.shape) if isinstance(parameter, Tensor) else ()
            if any(size.same_as(extent) and found != value for extent, found in extents):
                raise InputError(f"{size} is {value}, but {parameter.name!r} has shape {array.shape}.")


class LoadedFunction:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._program = program = read_program(path)
        self._model = model = tw.Model(program.engine())
        self.device = cpu() if program.kind == "cpu" else Device(program.kind, program.device)
        names = [spec.name for spec in (*model.inputs, *model.outputs)]
        numbered = {name: name.partition(":")[0] for name in names}
        in_order = all(number.isdigit() for number in numbered.values())
        self._names = sorted(names, key=lambda name: int(numbered[name])) if in_order else names

    def __call__(self, *args: Any) -> None:
        arrays = dict(zip(self._names, _unwrapped(args, self._names, self.device)))
        for spec in self._model.outputs:
            array = arrays[spec.name] = np.from_dlpack(arrays[spec.name])
            if (array.shape, array.dtype.name) != (spec.shape, spec.dtype):
                raise InputError(f"the output {spec} cannot go into {array.dtype.name}{list(array.shape)}.")
        for name, result in self._model.run({s.name: arrays[s.name] for s in self._model.inputs}).items():
            arrays[name][...] = result

    def time(self, args: Sequence[Any], number: int, repeat: int) -> list[float]:
        self(*args)  # starts the threads and touches the memory
        if self._program.kind == "cpu":
            totals = timeit.repeat(lambda: self(*args), number=number, repeat=repeat)
            return [total / number for total in totals]
        arrays = dict(zip(self._names, _unwrapped(args, self._names, self.device)))
        mean = GpuExecutable(self._program).timer(
            [np.ascontiguousarray(np.from_dlpack(arrays[spec.name])) for spec in self._program.inputs],
            [np.empty(spec.shape_with(), spec.dtype) for spec in self._program.outputs],
        )
        return [mean(number) for _ in range(repeat)]


class Module:
    def __init__(
        self, functions: Mapping[str, BuiltFunction | LoadedFunction], type_key: str = "llvm"
    ) -> None:
        self._functions, self.type_key = functions, type_key
        self.entry_name = "main" if "main" in functions else next(iter(functions))
        self.entry_func = functions[self.entry_name]
        self._kind = self.entry_func.device.kind
        # TVM keeps a GPU's code in a module of its own.
        is_host = type_key == "llvm" and self._kind != "cpu"
        self.imported_modules = [Module(functions, self._kind)] if is_host else []

    def __call__(self, *args: Any) -> None:
        self.entry_func(*args)

    def get_function(self, name: str, query_imports: bool = False) -> BuiltFunction | LoadedFunction:
        # A file holds one kernel and no name for it.
        if name in self._functions or name == "__tvm_main__" or isinstance(self.entry_func, LoadedFunction):
            return self._functions.get(name, self.entry_func)
        raise InputError(f"the module has no function {name!r}. It has: {', '.join(self._functions)}.")

    __getitem__ = get_function

    def time_evaluator(
        self,
        func_name: str,
        dev: Device,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        **options: object,
    ) -> Callable[..., BenchmarkResult]:
        dev.require()
        warn_unused("time_evaluator", {k: v or None for k, v in options.items()}, "calls run back to back.")
        function = self.get_function(func_name)

        def evaluate(*args: Any) -> BenchmarkResult:
            enough = math.ceil(min_repeat_ms / 1e3 / function.time(args, 1, 1)[0]) if min_repeat_ms else 0
            return BenchmarkResult(function.time(args, max(number, enough), repeat))

        return evaluate

    def get_source(self, fmt: str = "") -> str:
        form = _FORMS.get(fmt, fmt) or ("llvm" if self._kind == "cpu" else "source")
        return "\n".join(function.native.source(form) for function in self._built())

    def export_library(
        self, file_name: str | os.PathLike[str], fcompile: object = None, **options: object
    ) -> None:
        """Writes a `.tw` file, whatever the name ends in."""
        warn_unused("export_library", {"fcompile": fcompile, **options}, "a .tw file needs no linker.")
        function, *others = self._built()
        if others:
            raise UnsupportedError("a file holds one kernel. Build and export each function by itself.")
        function.save(file_name)

    def __getattr__(self, name: str) -> Any:
        absent("runtime.Module", name, "Save a kernel with export_library, and read it with get_source.")

    def _built(self) -> list[BuiltFunction]:
        built = [function for function in self._functions.values() if isinstance(function, BuiltFunction)]
        if not built:
            raise UnsupportedError("a loaded module can only be run. Use the module that tvm.build returned.")
        return built


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Module:
    return Module({"main": LoadedFunction(path)})


def _unwrapped(args: Sequence[Any], names: Sequence[str], where: Device) -> list[Any]:
    if len(args) != len(names):
        raise InputError(f"the kernel takes {len(names)} arguments ({', '.join(names)}), not {len(args)}.")
    for name, arg in zip(names, args):
        if isinstance(arg, NDArray) and arg.device.kind != "cpu" and arg.device != where:
            raise InputError(
                f"{name!r} is on {arg.device}, but the kernel runs on {where}. "
                f"Build for the target '{arg.device.kind} -device-index={arg.device.device_id}'."
            )
    return [arg.data if isinstance(arg, NDArray) else arg for arg in args]


ndarray = also_at("runtime.ndarray", nd)
__getattr__ = lacking(
    __name__, "Make arrays with tvm.nd.array. Call what tvm.build returns, or for a model use tw.compile."
)
