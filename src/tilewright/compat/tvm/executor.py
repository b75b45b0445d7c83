"""A compiled model, and TVM's two ways to run one: the graph executor and the virtual machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import numpy as np

import tilewright as tw
from tilewright import InputError, UnsupportedError
from tilewright.compat.tvm import native, nd
from tilewright.compat.tvm.gaps import absent, warn_unused
from tilewright.compat.tvm.network import Network
from tilewright.compat.tvm.target import Spelling, chosen
from tilewright.compat.tvm.timing import BenchmarkResult, evaluator, wall_clock

SOURCE_FORMS = {"ll": "llvm", "s": "asm", **dict.fromkeys(("cu", "cl", "hip", "metal"), "source")}
_IN_A_TUPLE = "tuple:"  # starts the name of a lone output, so that a saved file remembers it


class Library:
    """Stands for Relay's factory, Relax's executable, and the modules inside either."""

    def __init__(
        self,
        program: native.AnyProgram,
        network: Network | None = None,
        compilation: Callable[[], native.Compilation] | None = None,
    ) -> None:
        self.program, self.bound, self._compilation = program, network.bound if network else {}, compilation
        self.lib = self.module = self.mod = self
        self.imported_modules = self.imports = [self] if program.kind != "cpu" else []

    @staticmethod
    def of(network: Network, target: Spelling | None) -> Library:
        job = network.source, chosen(target).native, network.options()
        program = native.compile_program(*job)
        if network.returns_tuple and len(program.outputs) == 1:
            output = replace(program.outputs[0], name=_IN_A_TUPLE + program.outputs[0].name)
            program = replace(program, outputs=(output,))
        return Library(program, network, cache(partial(native.compilation_of, *job)))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in ("default", "stats"):
            absent("a model's module", name, "Take 'default' for a GraphModule, or make a VirtualMachine.")
        return self.stats if name == "stats" else partial(GraphModule, self)

    def __iter__(self) -> Iterator[Any]:
        """Older scripts unpack the graph, the library and the parameters."""
        return iter((self.get_graph_json(), self, self.get_params()))

    def get_lib(self) -> Self:
        return self

    jit = get_lib

    def get_graph_json(self) -> str:
        """The library holds the graph."""
        return "{}"

    def get_params(self) -> dict[str, nd.NDArray]:
        """The library holds those too."""
        return {}

    def stats(self) -> str:
        inputs, outputs = (", ".join(map(str, x)) for x in (self.program.inputs, self.program.outputs))
        return f"({inputs}) -> ({outputs}) for {self.program.arch or self.program.kind}"

    def get_source(self, fmt: str = "") -> str:
        if not self._compilation:
            raise UnsupportedError("a loaded module can only be run. Use the module that was built.")
        form = SOURCE_FORMS.get(fmt, fmt) or ("llvm" if self.program.kind == "cpu" else "source")
        codes = dict.fromkeys(call.kernel.code for call in self._compilation().lower())
        if lacking := [code for code in codes if form not in code.forms]:
            raise InputError(f"there is no source form {fmt!r}. Choose from: {', '.join(lacking[0].forms)}.")
        return "\n".join(code.source(form) for code in codes)

    inspect_source = get_source

    def export_library(self, file_name: native.Path, fcompile: object = None, **options: object) -> None:
        """Writes a `.tw` file, whatever the name ends in."""
        warn_unused("export_library", {"fcompile": fcompile, **options}, "a .tw file needs no linker.")
        native.write_program(self.program, file_name)

    def exportable(self) -> tw.Model:
        return tw.Model(self.program.engine())

    def __getattr__(self, name: str) -> Any:
        absent("a model's module", name, "Run it in a GraphModule or a VirtualMachine, or export_library.")


class _Runner:
    def __init__(self, library: Library, device: nd.Device | list[nd.Device], **options: object) -> None:
        warn_unused(type(self).__name__, options, "a model runs as one native call.")
        self._device = device = device[0] if isinstance(device, list) else device
        if not isinstance(library, Library):
            raise InputError(f"expected a compiled model, not a {type(library).__name__}.")
        if device.kind != library.program.kind:
            raise InputError(f"the model is compiled for {library.program.kind}, and cannot run on {device}.")
        self._library, self._model = library, tw.Model(library.program.on_device(device.device_id).engine())
        self._specs = {spec.name: spec for spec in self._model.inputs}
        self._inputs: dict[str, nd.NDArray] = {}
        self._outputs: list[nd.NDArray] | None = None

    def _run(self, inputs: dict[str, Any]) -> list[nd.NDArray]:
        outputs = self._model.run({name: nd.viewed(x) for name, x in inputs.items()})
        if not all(isinstance(y, np.ndarray) for y in outputs.values()):
            raise UnsupportedError("the model gives a sequence or an optional. Run it with tw.compile.")
        return [nd.NDArray(np.asarray(outputs[spec.name]), self._device) for spec in self._model.outputs]

    def _results(self) -> list[nd.NDArray]:
        if self._outputs is None:
            raise InputError("the model has no outputs yet. Run it first.")
        return self._outputs

    def __getattr__(self, name: str) -> Any:
        absent(type(self).__name__, name, "`tilewright run --profile` and `tilewright report` show more.")


class GraphModule(_Runner):
    def __init__(self, module: GraphModule | Library, *devices: nd.Device) -> None:
        """Scripts wrap what `lib["default"](device)` gave, which is already one of these."""
        if isinstance(module, GraphModule):
            vars(self).update(vars(module))
        else:
            super().__init__(module, [*devices, nd.cpu()])

    @property
    def module(self) -> Self:
        return self

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """Copies. As in TVM, a NumPy array is converted to the input's type."""
        for name, given in [*params.items(), *([] if key is None else [(key, value)])]:
            if name not in self._library.bound:
                spec, array = self._spec(name), nd.viewed(given)
                dtype = given.dtype if isinstance(given, nd.NDArray) else spec.dtype
                fresh = nd.empty(array.shape, dtype, self._device).copyfrom(array)
                vars(self._inputs.setdefault(spec.name, fresh)).update(vars(fresh))  # for `get_input`'s
            elif not np.array_equal(nd.viewed(given), self._library.bound[str(name)], equal_nan=True):
                raise InputError(
                    f"{name!r} became a constant. To set it, leave it out of the build's params."
                )

    def load_params(self, params_bytes: bytes) -> None:
        self.set_input(None, None, **nd.load_param_dict(params_bytes))

    def run(self, **input_dict: Any) -> None:
        """As in TVM, an array that `get_output` gave shows the latest run."""
        self.set_input(None, None, **input_dict)
        outputs = self._run(self._inputs)
        for held, output in zip(self._outputs or (), outputs):
            vars(held).update(vars(output))
        self._outputs = self._outputs or outputs

    def get_input(self, index: str | int, out: nd.NDArray | None = None) -> nd.NDArray:
        """One that was never set holds zeros."""
        if (spec := self._spec(index)).name not in self._inputs:
            shape = spec.shape_with(1 for _ in spec.shape)
            self._inputs[spec.name] = nd.empty(shape, spec.dtype, self._device)
        return out.copyfrom(self._inputs[spec.name]) if out else self._inputs[spec.name]

    def get_output(self, index: int, out: nd.NDArray | None = None) -> nd.NDArray:
        return out.copyfrom(self._results()[index]) if out else self._results()[index]

    def get_num_inputs(self) -> int:
        return len(self._specs)

    def get_num_outputs(self) -> int:
        return len(self._model.outputs)

    def get_input_index(self, name: str) -> int:
        return list(self._specs).index(name) if name in self._specs else -1

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {n: x.shape for n, x in self._specs.items()}, {n: x.dtype for n, x in self._specs.items()}

    def time_evaluator(
        self, func_name: str, dev: nd.Device, *args: Any, **options: Any
    ) -> Callable[..., Any]:
        for name in self._specs:
            self.get_input(name)
        return evaluator(wall_clock(self[func_name]), *args, **options)

    def benchmark(
        self,
        device: nd.Device,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        **inputs: Any,
    ) -> BenchmarkResult:
        """Always end to end: on a GPU, with the copies."""
        self.set_input(None, None, **inputs)
        options = {"min_repeat_ms": min_repeat_ms, "cooldown_interval_ms": cooldown_interval_ms}
        result: BenchmarkResult = self.time_evaluator(func_name, device, number, repeat, **options)()
        return result

    def _spec(self, key: str | int) -> tw.TensorSpec:
        name = list(self._specs)[key] if isinstance(key, int) and 0 <= key < len(self._specs) else key
        if name not in self._specs:
            raise native.unknown_name("input", name, self._specs)
        return self._specs[str(name)]


class VirtualMachine(_Runner):
    """Relax's and Relay's. A model is the one function "main"."""

    def __getitem__(self, func_name: str) -> Callable[..., Any]:
        return partial(self.invoke, func_name)

    def invoke(self, func_name: str, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self._as_returned(self._run(self._named(func_name, args, kwargs)))
        return self.invoke_stateful(func_name)

    def invoke_stateful(self, func_name: str, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        self._outputs = self._run(self._inputs)
        return self.get_outputs(func_name)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.invoke("main", *args, **kwargs)

    def set_input(self, func_name: str, *args: Any, **kwargs: Any) -> None:
        """As in TVM, it copies a NumPy array, and keeps an NDArray."""
        given = self._named(func_name, args, kwargs)
        self._inputs = {k: x if isinstance(x, nd.NDArray) else nd.array(x) for k, x in given.items()}

    def get_outputs(self, func_name: str | None = None) -> Any:
        """Relay's takes no name, and always gives a list."""
        return self._as_returned(self._results()) if func_name else tuple(self._results())

    def _as_returned(self, outputs: list[nd.NDArray]) -> Any:
        is_alone = len(outputs) == 1 and not self._model.outputs[0].name.startswith(_IN_A_TUPLE)
        return outputs[0] if is_alone else tuple(outputs)

    def time_evaluator(
        self, func_name: str, dev: nd.Device, *args: Any, **options: Any
    ) -> Callable[..., Any]:
        function = getattr(self, func_name) if func_name.startswith("invoke") else self[func_name]
        return evaluator(wall_clock(function), *args, **options)

    def _named(self, func_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if func_name != "main":
            raise native.unknown_name("function", func_name, ["main"], owner="module")
        if len(args) + len(kwargs) != len(self._specs):
            names, given = ", ".join(self._specs), len(args) + len(kwargs)
            raise InputError(f"main takes {len(self._specs)} arguments ({names}), not {given}.")
        return dict(zip(self._specs, args)) | kwargs
