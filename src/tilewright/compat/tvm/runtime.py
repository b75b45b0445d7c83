"""`tvm.runtime`: built kernels, called as TVM calls them, with the outputs among the arguments."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import InputError, UnsupportedError
from tilewright.compat.tvm import expression, native, nd
from tilewright.compat.tvm.executor import SOURCE_FORMS, Library, VirtualMachine
from tilewright.compat.tvm.expression import Var
from tilewright.compat.tvm.function import Parameter
from tilewright.compat.tvm.gaps import absent, lacking, module_of, warn_unused
from tilewright.compat.tvm.nd import Device, NDArray, cpu, device
from tilewright.compat.tvm.tensor import Tensor as TeTensor
from tilewright.compat.tvm.timing import BenchmarkResult, evaluator, wall_clock

_BINARIES = ("cubin", "hsaco")
_DEVICE_FILES = ("cl", "cu", "hip", "metal", "ptx", *_BINARIES)


class BuiltFunction:
    def __init__(self, function: tw.Function, params: Sequence[Parameter], target: native.Device) -> None:
        self.native, self._params, self._target = function, params, target
        self.device = cpu() if target.kind == "cpu" else Device(target.kind, target.index)

    def __call__(self, *args: Any) -> None:
        inputs, outputs = self._by_role(args)
        self.native(*inputs, out=outputs)

    def time(self, args: Sequence[Any], number: int, repeat: int) -> list[float]:
        inputs, outputs = self._by_role(args)
        return self.native.time(*inputs, out=outputs, number=number, repeat=repeat)

    def save(self, path: str | os.PathLike[str]) -> None:
        """A `.tw` file lists inputs apart from outputs, so each name gets its argument's position."""
        if not all(isinstance(parameter, TeTensor) for parameter in self._params):
            raise UnsupportedError(
                "a kernel with a te.var() argument cannot be saved. Pass a tensor instead."
            )
        program = native.kernel_program(self.native, self._target, None)
        computed = [isinstance(p, TeTensor) and p.native.stage is not None for p in self._params]
        positions = iter(sorted(range(len(computed)), key=computed.__getitem__))
        inputs, outputs = (
            tuple(replace(spec, name=f"{next(positions)}:{spec.name}") for spec in specs)
            for specs in (program.inputs, program.outputs)
        )
        native.write_program(replace(program, inputs=inputs, outputs=outputs), path)

    def _by_role(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        arrays = _unwrapped(args, [parameter.name for parameter in self._params], self.device)
        inputs, outputs = list[Any](), list[Any]()
        for parameter, array in zip(self._params, arrays):
            if isinstance(parameter, TeTensor):
                side = outputs if parameter.native.stage else inputs
                side.append(array)
            elif parameter.scalar:
                inputs.append(np.array(array, parameter.dtype))
            else:
                self._check_size(parameter, array, arrays)
        return inputs, outputs

    def _check_size(self, size: Var, value: int, arrays: Sequence[Any]) -> None:
        for parameter, array in zip(self._params, arrays):
            extents = zip(parameter.shape, array.shape) if isinstance(parameter, TeTensor) else ()
            if any(size.same_as(extent) and found != value for extent, found in extents):
                raise InputError(f"{size} is {value}, but {parameter.name!r} has shape {array.shape}.")


class LoadedFunction:
    def __init__(self, program: native.AnyProgram, names: Sequence[str]) -> None:
        self._program, self._names, self._model = program, names, tw.Model(program.engine())
        self.device = cpu() if program.kind == "cpu" else Device(program.kind, program.device)

    def __call__(self, *args: Any) -> None:
        arrays = dict(zip(self._names, _unwrapped(args, self._names, self.device)))
        for name, result in self._model.run({s.name: arrays[s.name] for s in self._model.inputs}).items():
            array, result = np.from_dlpack(arrays[name]), np.asarray(result)
            if (array.shape, array.dtype) != (result.shape, result.dtype):
                found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (result, array))
                raise InputError(f"the output {name!r} is {found}, and cannot go into {wanted}.")
            array[...] = result

    def time(self, args: Sequence[Any], number: int, repeat: int) -> list[float]:
        if self._program.kind == "cpu":
            return wall_clock(self)(args, number, repeat)
        self(*args)  # which checks them
        arrays = dict(zip(self._names, _unwrapped(args, self._names, self.device)))
        mean = native.GpuExecutable(self._program).timer(
            [np.ascontiguousarray(np.from_dlpack(arrays[spec.name])) for spec in self._program.inputs],
            [np.empty(spec.shape_with(), spec.dtype) for spec in self._program.outputs],
        )
        return [mean(number) for _ in range(repeat)]


@dataclass(frozen=True)
class DeviceFile:
    """A GPU's code, which TVM loads apart from the host's."""

    path: str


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
        self.imported_modules = self.imports = [Module(functions, self._kind)] if is_host else []

    def __call__(self, *args: Any) -> None:
        self.entry_func(*args)

    def get_function(self, name: str, query_imports: bool = False) -> BuiltFunction | LoadedFunction:
        # A file holds one kernel and no name for it.
        if name in self._functions or name == "__tvm_main__" or isinstance(self.entry_func, LoadedFunction):
            return self._functions.get(name, self.entry_func)
        raise InputError(f"the module has no function {name!r}. It has: {', '.join(self._functions)}.")

    __getitem__ = get_function

    def time_evaluator(
        self, func_name: str, dev: Device, *args: Any, **options: Any
    ) -> Callable[..., BenchmarkResult]:
        dev.require()
        return evaluator(self.get_function(func_name).time, *args, **options)

    def get_source(self, fmt: str = "") -> str:
        form = SOURCE_FORMS.get(fmt, fmt) or ("llvm" if self._kind == "cpu" else "source")
        return "\n".join(function.native.source(form) for function in self._built())

    inspect_source = get_source

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Source or a GPU's binary, if the name ends as one does. An object file is a whole `.tw` file."""
        form = fmt or Path(file_name).suffix[1:]
        if form in _BINARIES:
            binaries: Any = native.code_of(self.exportable()).build()
            if form != dict(zip(("cuda", "rocm"), _BINARIES)).get(self._kind) or len(binaries) != 1:
                raise UnsupportedError(f"this kernel is not one {form} file. Use tw.export(f, frozen=True).")
            native.write_atomically(file_name, [binaries[0].image])
        elif form in (*SOURCE_FORMS, "asm", "ptx"):
            native.write_atomically(file_name, [self.get_source(form).encode()])
        else:
            self._only().save(file_name)

    write_to_file = save

    def import_module(self, module: DeviceFile) -> None:
        warn_unused("import_module", {module.path: module}, "the host's file already holds the GPU's code.")

    def export_library(
        self, file_name: str | os.PathLike[str], fcompile: object = None, **options: object
    ) -> None:
        """Writes a `.tw` file, whatever the name ends in."""
        warn_unused("export_library", {"fcompile": fcompile, **options}, "a .tw file needs no linker.")
        self._only().save(file_name)

    def exportable(self) -> tw.Function:
        return self._only().native

    def __getattr__(self, name: str) -> Any:
        absent("runtime.Module", name, "Save a kernel with export_library, and read it with get_source.")

    def _only(self) -> BuiltFunction:
        function, *others = self._built()
        if others:
            raise UnsupportedError("a file holds one kernel. Build and export each function by itself.")
        return function

    def _built(self) -> list[BuiltFunction]:
        built = [function for function in self._functions.values() if isinstance(function, BuiltFunction)]
        if not built:
            raise UnsupportedError("a loaded module can only be run. Use the module that tvm.build returned.")
        return built


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Any:
    """A kernel, whose arguments are numbered, or else a model."""
    if Path(path).suffix[1:] in _DEVICE_FILES and os.path.isfile(path):
        return DeviceFile(os.fspath(path))
    program = native.read_program(path)
    specs = (*program.inputs, *program.outputs)
    names = [x.name for at in range(len(specs)) for x in specs if x.name.startswith(f"{at}:")]
    return Module({"main": LoadedFunction(program, names)}) if len(names) == len(specs) else Library(program)


def enabled(target: str) -> bool:
    return device(target).exist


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


ndarray, Tensor, Executable, convert = nd, NDArray, Library, expression.convert
tensor, empty, from_dlpack = nd.array, nd.empty, nd.from_dlpack
load_param_dict, save_param_dict = nd.load_param_dict, nd.save_param_dict
vm = relax_vm = module_of("runtime.vm", VirtualMachine=VirtualMachine)
__getattr__ = lacking(__name__, "Make arrays with tvm.nd.array, and call what tvm.build returns.")
