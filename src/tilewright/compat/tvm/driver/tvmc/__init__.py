"""`tvm.driver.tvmc`: load, tune, compile and run a model. A package is a tar file that holds a `.tw` file."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

import tilewright as tw
from tilewright import Error as TVMCException
from tilewright.compat.tvm import native, nd
from tilewright.compat.tvm.contrib import TempDirectory
from tilewright.compat.tvm.executor import GraphModule, Library
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, module_of, warn_unused
from tilewright.compat.tvm.history import snapshot
from tilewright.compat.tvm.network import Network, Params, changed, network_of, pytorch
from tilewright.compat.tvm.relay.frontend import from_onnx, from_pytorch
from tilewright.compat.tvm.target import Spelling, Target
from tilewright.compat.tvm.timing import BenchmarkResult
from tilewright.compat.tvm.transform import FIXED
from tilewright.compat.tvm.workload import ONE_SEARCH

__all__ = ["TVMCException", "TVMCModel", "TVMCPackage", "TVMCResult", "compile", "load", "run", "tune"]

_FORMATS = {".pth": "pytorch", ".pt": "pytorch", ".zip": "pytorch", ".pt2": "pt2", ".h5": "keras"}
_FORMATS |= {".pb": "pb", ".tflite": "tflite", ".pdmodel": "paddle"}
_LIBRARY, _MODEL, _PARAMS, _RECORDS = "mod.so", "model.onnx", "model.params", "tuning_records"


class TVMCModel:
    def __init__(self, mod: Any = None, params: Params = None, model_path: native.Path | None = None) -> None:
        self._folder, self.sources = TempDirectory(), native.sources_at(model_path)
        if model_path:
            _unpack(model_path, self._folder.path, _MODEL, _PARAMS, _RECORDS)
            mod = from_onnx(self._folder.path / _MODEL)[0]
            params = nd.load_param_dict((self._folder.path / _PARAMS).read_bytes())
        self.mod: IRModule = changed(mod)
        self.params = params or {}

    def default_tuning_records_path(self) -> str:
        return self._folder.relpath(_RECORDS)

    def default_package_path(self) -> str:
        return self._folder.relpath("model_package.tar")

    def summary(self, file: IO[str] | None = None) -> None:
        print(self.mod, file=file)

    def save(self, model_path: native.Path) -> None:
        main, records = network_of(self.mod, self.params), Path(self.default_tuning_records_path())
        if main.precision != "float32" or not hasattr(main.source, "SerializeToString"):
            raise tw.UnsupportedError("only a model from ONNX or TorchScript can be saved, before any pass.")
        members = {_MODEL: main.source.SerializeToString(), _PARAMS: nd.save_param_dict(main.bound)}
        _pack(
            model_path, {**members, _RECORDS: records.read_bytes() if records.exists() else b""}, self.sources
        )


class TVMCPackage:
    def __init__(self, package_path: native.Path) -> None:
        self.package_path, self._folder = package_path, TempDirectory()
        self.lib_path = os.fspath(package_path)
        if not native.is_tw_file(package_path):
            _unpack(package_path, self._folder.path, _LIBRARY)
            self.lib_path = self._folder.relpath(_LIBRARY)


@dataclass(frozen=True)
class TVMCResult:
    outputs: dict[str, NDArray[Any]]
    times: BenchmarkResult

    def format_times(self) -> str:
        return str(self.times)

    def get_output(self, name: str) -> NDArray[Any]:
        return self.outputs[name]

    def save(self, output_path: native.Path) -> None:
        native.write_outputs(os.fspath(output_path).removesuffix(".npz") + ".npz", self.outputs)

    def __str__(self) -> str:
        return f"{self.times}\nOutputs: {', '.join(self.outputs)}"


def load(
    path: native.Path,
    model_format: str | None = None,
    shape_dict: Mapping[str, Sequence[Any]] | None = None,
    **options: Any,
) -> TVMCModel:
    match model_format or _FORMATS.get(Path(path).suffix, "onnx"):
        case "onnx":
            opened = native.open_model(path)
            model, sources = TVMCModel(*from_onnx(opened, shape_dict, **options)), opened.files
        case "pt2" if not shape_dict:
            opened = native.open_model(path)
            model, sources = TVMCModel(Network(opened)), opened.files
        case "pytorch" if shape_dict:
            imported = from_pytorch(pytorch().jit.load(path), list(shape_dict.items()), **options)
            model, sources = TVMCModel(*imported), native.sources_at(path)
        case "pytorch" | "pt2":
            raise tw.InputError("TorchScript needs its inputs' shapes, and an exported program takes none.")
        case other:
            raise tw.UnsupportedError(f"the model format {other!r} is not supported. Export it to ONNX.")
    model.sources = sources
    return model


def tune(
    tvmc_model: TVMCModel,
    target: Spelling = "llvm",
    tuning_records: native.Path | None = None,
    prior_records: native.Path | None = None,
    enable_autoscheduler: bool = False,
    *,
    trials: int | None = None,
    tasks: Sequence[int] | None = None,
    **options: Any,
) -> native.Path:
    """Without `trials`, it stops after a minute, or when little is left to gain."""
    main, path = (
        _prepared(tvmc_model, "tune", options),
        tuning_records or tvmc_model.default_tuning_records_path(),
    )
    native.check_not_a_source(path, tvmc_model.sources, "Name another file for the records.")
    if prior_records:
        native.merge_files([prior_records], path)
    fixed: Any = {"precision": main.precision, "input_values": main.bound}
    tw.tune(main.source, records=path, target=_target(target).native, trials=trials, tasks=tasks, **fixed)
    return path


def compile(
    tvmc_model: TVMCModel,
    target: Spelling = "llvm",
    opt_level: int = 3,
    *,
    tuning_records: native.Path | None = None,
    package_path: native.Path | None = None,
    dump_code: str | Sequence[str] | None = None,
    **options: Any,
) -> TVMCPackage:
    """Without `tuning_records`, it takes those that `tune` kept with the model."""
    main = _prepared(tvmc_model, "compile", {"opt_level": opt_level if opt_level < 2 else None, **options})
    own, path = (
        Path(tvmc_model.default_tuning_records_path()),
        package_path or tvmc_model.default_package_path(),
    )
    records = tuning_records or (own if own.exists() and own.stat().st_size else None)
    main = changed(main, records=snapshot([records]) if records else None)["main"]
    library, folder = Library.of(main, _target(target)), TempDirectory()
    library.export_library(folder.path / _LIBRARY)
    sources = (*tvmc_model.sources, *native.sources_at(records))
    _pack(path, {_LIBRARY: (folder.path / _LIBRARY).read_bytes()}, sources)
    for form in dump_code.replace(",", " ").split() if isinstance(dump_code, str) else dump_code or ():
        text = str(main) if form == "relay" else library.get_source("loops" if form == "tir" else form)
        native.write_atomically(f"{os.fspath(path)}.{form}", [text.encode()])
    return TVMCPackage(path)


def run(
    tvmc_package: TVMCPackage,
    device: str = "cpu",
    *,
    inputs: Mapping[str, Any] | None = None,
    fill_mode: str = "random",
    repeat: int = 10,
    number: int = 10,
    benchmark: bool = False,
    end_to_end: bool = False,
    **options: Any,
) -> TVMCResult:
    """Without `benchmark`, the times are of one run."""
    check_local(options)
    warn_unused("tvmc.run", {k: v or None for k, v in options.items()}, "see `tilewright run --help`.")
    if not isinstance(tvmc_package, TVMCPackage):
        raise tw.InputError("run takes a package. Make one from the model with tvmc.compile.")
    program, where = native.read_program(tvmc_package.lib_path), nd.device(device)
    module, feeds = GraphModule(Library(program), where), {k: nd.viewed(x) for k, x in (inputs or {}).items()}
    native.add_random_inputs(native.fed_inputs(program), feeds, {}, fill_mode)
    module.set_input(None, None, **feeds)
    times = module.benchmark(where, "run", *((repeat, number) if benchmark else (1, 1)))
    return TVMCResult(
        {f"output_{k}": module.get_output(k).data for k in range(module.get_num_outputs())}, times
    )


def _prepared(model: TVMCModel, job: str, options: dict[str, Any]) -> Network:
    """With the options that tuning and compiling share. The compiler chooses the layouts either way."""
    main, precision = (
        network_of(model.mod, model.params),
        options.pop("mixed_precision_calculation_type", None),
    )
    if options.pop("mixed_precision", False):
        main = changed(main, precision=precision or "float16")["main"]
    check_local(options)
    if options.get("output_format") == "mlf":
        raise tw.UnsupportedError(
            "the Model Library Format is not supported. Use `tilewright export --target c`."
        )
    asked = {name: value for name, value in options.items() if name != "target_host"}
    warn_unused(f"tvmc {job}", asked, ONE_SEARCH if job == "tune" else FIXED)
    return main


def check_local(options: Mapping[str, object]) -> None:
    if any(map(options.get, ("hostname", "rpc_key", "rpc_tracker"))):
        raise tw.UnsupportedError("RPC is not supported. For other machines, see docs/cluster.md.")


def _target(target: Spelling) -> Target:
    """It may also be a file of JSON."""
    return Target(Path(target).read_text() if isinstance(target, str) and os.path.isfile(target) else target)


def _pack(path: native.Path, members: Mapping[str, bytes], sources: Any) -> None:
    native.check_not_a_source(path, sources, "Name another file.")
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    native.write_atomically(path, [file.getbuffer()])


def _unpack(path: native.Path, folder: Path, *names: str) -> None:
    """Only these members are read, so an archive cannot choose where anything is written."""
    try:
        with tarfile.open(path) as archive:
            for name in names:
                (folder / name).write_bytes((archive.extractfile(name) or io.BytesIO()).read())
    except (OSError, KeyError, tarfile.TarError) as error:
        reason = error.strerror if isinstance(error, OSError) else f"it is no archive with {names[0]}"
        raise tw.ModelError(f"cannot read {os.fspath(path)!r}: {reason}. Make it again with tvmc.") from error


model = module_of("driver.tvmc.model", TVMCModel=TVMCModel, TVMCPackage=TVMCPackage, TVMCResult=TVMCResult)
frontends = module_of("driver.tvmc.frontends", load_model=load)
autotuner = module_of("driver.tvmc.autotuner", tune_model=tune)
compiler = module_of("driver.tvmc.compiler", compile_model=compile)
runner = module_of("driver.tvmc.runner", run_module=run)
__getattr__ = lacking(__name__)
