"""`tw.export`: from a model or a kernel, compiled or not, to a folder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias, Unpack, runtime_checkable

from tilewright.deploy.cpu_engine import cpu_engine
from tilewright.deploy.engine import checked_name
from tilewright.deploy.folder import Files, checked_folder, write_folder
from tilewright.deploy.frozen import frozen_files
from tilewright.deploy.gpu_engine import gpu_engine
from tilewright.deploy.kernel import KernelSource, kernel_program
from tilewright.deploy.library import find_toolchain, library_files
from tilewright.deploy.platforms import (
    WEB,
    Platform,
    common_platform,
    devices_for,
    named_platform,
    platform_of,
)
from tilewright.deploy.portable_source import portable_files
from tilewright.deploy.web import web_devices, web_files
from tilewright.driver import compile_program
from tilewright.errors import InputError, OpenInputsError, TargetError
from tilewright.frontend import Source, open_model, traced
from tilewright.kernels import Function, build
from tilewright.options import DEFAULTS, OptionKeywords, Options, takes_options
from tilewright.runtime import Model, engine_of, read_program
from tilewright.runtime.files import sources_at
from tilewright.runtime.host import checked_threads
from tilewright.runtime.model import AnyProgram
from tilewright.runtime.twfile import is_tw_file
from tilewright.schedule import Schedule
from tilewright.select.records import Path
from tilewright.target import Device, Target
from tilewright.target.parse import is_portable


@runtime_checkable
class Wrapper(Protocol):
    """Another library's interface to a kernel or a model, such as what `tvm.build` returns."""

    def exportable(self) -> Model | Function: ...


Exportable: TypeAlias = Source | Model | Function | KernelSource


@takes_options
def export(
    model: Exportable | Wrapper,
    output: Path,
    *,
    name: str = "model",
    target: Target | Sequence[Target] = "cpu",
    platform: str | None = None,
    frozen: bool = False,
    records: Path | None = None,
    threads: int | None = None,
    example_inputs: object = None,
    **keywords: Unpack[OptionKeywords],
) -> None:
    """Write a model or a kernel to the folder `output`, as a library for C, C++ and Swift.

    `model` is what `compile` or `build` takes or returns, or a `.tw` file. `name` starts every symbol.
    With several CPUs as `target`, the library runs the best code that its machine can.
    `platform`, such as "macos-aarch64", is the system to build for, and "web" gives an ES module.
    The target "c" gives portable source instead, and `frozen` a GPU's bare kernels.
    """
    folder, name = checked_folder(output), checked_name(name)
    model = model.exportable() if isinstance(model, Wrapper) else model
    system = None if platform in (None, WEB) else named_platform(platform)
    targets = list(target) if isinstance(target, list | tuple) else [target]
    options = Options.given_to("export", records, keywords)
    model = traced(model, example_inputs, options.input_shapes)
    if isinstance(model, Function | Schedule | list | tuple):
        unused = {
            "winograd": not options.winograd,
            "precision": options.precision != "float32",
            "input_values": options.input_values,
            "tolerance": options.tolerance,
        }
        _refuse("this is a kernel", unused)
    if isinstance(model, Model):
        sources = engine_of(model).sources
    elif isinstance(model, Function):
        sources = model._sources
    elif isinstance(model, Schedule | list | tuple) or is_tw_file(model):
        sources = sources_at(model)
    else:
        model = open_model(model)
        sources = model.files
    sources += sources_at(records)
    try:
        if platform == WEB:
            _refuse("this is for the web", {"frozen": frozen, "the other targets": targets[1:]})
            files = _for_the_web(model, name, targets[0], threads, options)
        else:
            files = _files(model, name, targets, system, frozen, threads, options)
        write_folder(folder, name, files, sources)
    except OpenInputsError as needed:
        has_advice = "\n  To " in str(needed)
        raise (needed if has_advice else needed.advising("export")) from None


def _files(
    model: Exportable,
    name: str,
    targets: list[Any],
    platform: Platform | None,
    frozen: bool,
    threads: int | None,
    options: Options,
) -> Files:
    if isinstance(model, Model) or is_tw_file(model):
        program = _compiled(model, threads, options, target=targets != ["cpu"], frozen=frozen)
        own = platform_of(program.arch) if platform and program.kind == "cpu" else platform
        if own != platform:
            raise TargetError(f"the model is compiled for {own}. For {platform}, export its ONNX file.")
        return _library([program], name, platform)
    if isinstance(model, Function):
        _refuse("the kernel is already built", {"records": options.records})
        # Its schedule suits its own target, which is therefore the default.
        if targets == ["cpu"] and not (platform and model._target.kind == "cpu"):
            targets = [model._target]
        model = model.schedule
    if any(map(is_portable, targets)):
        unused = {"the other targets": len(targets) > 1, "platform": platform, "frozen": frozen}
        unused["threads"] = threads not in (None, 1)
        _refuse("the target 'c' is source for one thread of any system", unused)
        return portable_files(model, name, targets[0], options)
    devices = devices_for(targets, platform, threads)
    if frozen:
        _refuse("frozen kernels are for any host", {"platform": platform, "the other targets": devices[1:]})
        return frozen_files(model, name, devices[0], options)
    platform = common_platform([device.triple for device in devices if device.kind == "cpu"], platform)
    find_toolchain(platform)  # so that a missing one is reported before compiling
    return _library([_program(model, device, options) for device in devices], name, platform)


def _refuse(reason: str, options: dict[str, Any]) -> None:
    if given := [option for option, is_given in options.items() if is_given]:
        raise InputError(f"{reason}, so leave out {' and '.join(given)}.")


def _for_the_web(model: Exportable, name: str, target: Any, threads: int | None, options: Options) -> Files:
    if isinstance(model, Model) or is_tw_file(model):
        return web_files([_compiled(model, threads, options, target=target != "cpu")], name)
    if isinstance(model, Function):
        _refuse("the kernel is already built", {"records": options.records})
        model = model.schedule
    return web_files([_program(model, device, options) for device in web_devices(target, threads)], name)


def _compiled(model: Any, threads: int | None, options: Options, **others: bool) -> AnyProgram:
    given = {key: value != getattr(DEFAULTS, key) for key, value in vars(options).items()}
    _refuse("the model is already compiled", {**others, **given})
    try:
        program = engine_of(model).program if isinstance(model, Model) else read_program(model)
    except OpenInputsError:
        raise InputError(
            "the model is compiled at first use, which a library cannot do. "
            "Export its ONNX file instead, with the input_shapes or input_values that it asks for."
        ) from None
    if threads is not None and program.kind == "cpu":
        return replace(program, threads=checked_threads(threads))
    return program


def _program(model: Source | KernelSource, device: Device, options: Options) -> AnyProgram:
    if isinstance(model, Schedule | list | tuple):
        function = build(model, target=device, records=options.records)
        return kernel_program(function, device, options.input_shapes)
    return compile_program(model, device, options)


def _library(programs: Sequence[AnyProgram], name: str, wanted: Platform | None) -> Files:
    """Of one program for a GPU, or of one or more for CPUs."""
    for_cpus = [program for program in programs if program.kind == "cpu"]
    platform = common_platform([program.triple for program in for_cpus], wanted)
    first = programs[0]
    engine = cpu_engine(for_cpus, name, platform) if first.kind == "cpu" else gpu_engine(first, platform)
    return library_files(engine, name, find_toolchain(platform))
