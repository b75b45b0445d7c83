"""From a target's options to a `Gpu`. Only a bare kind, such as "cuda", asks the driver."""

import re
from dataclasses import asdict, replace

from tilewright.errors import TargetError
from tilewright.runtime import gpu as drivers
from tilewright.runtime.gpu.driver import Limits
from tilewright.runtime.gpu.program import GpuKind
from tilewright.target.gpu import ARCHITECTURES, PORTABLE, Gpu
from tilewright.target.options import GPU_TAGS, TargetOptions, unknown

_CODE_OBJECTS = (4, 5, 6)
_OLDEST_CUDA = 75
_ARCH_OPTION = {"cuda": "-arch=sm_80, or a tag such as nvidia/nvidia-t4", "rocm": "-mcpu=gfx906"}
_LIMITS = {  # TVM's option: our field
    "max_num_threads": "max_threads",
    "max_threads_per_block": "max_threads",
    "max_shared_memory_per_block": "shared_bytes",
    "registers_per_block": "unit_registers",
    "max_function_args": "max_arguments",
    "thread_warp_size": "warp",
}


def parse_gpu(kind: GpuKind, options: TargetOptions) -> Gpu:
    arch, card = options.text("arch") or options.text("mcpu"), GPU_TAGS.get(options.tag)
    index = options.number("device-index", least=0)
    if arch:
        gpu = _architecture(kind, arch)
    elif card:
        typical = PORTABLE.get(kind) or _architecture(kind, card.arch)
        gpu = replace(typical, name=card.name, units=card.units)
    else:
        gpu = _ask_driver(kind, index)
    gpu = replace(gpu, index=index or 0, units=options.number("num-cores") or gpu.units)
    return _narrowed(_with_code_object(gpu, options) if kind == "rocm" else gpu, options)


def _described(limits: Limits) -> Gpu:
    """What a device says of itself, and for the rest, what is typical of its architecture."""
    if limits.kind == "cuda" and (capability := _capability(limits.arch)):
        typical = [gpu for gpu in ARCHITECTURES["cuda"].values() if gpu.capability <= capability][-1]
    else:
        typical = PORTABLE.get(limits.kind) or _architecture(limits.kind, limits.arch)
    gpu = replace(typical, **asdict(limits))
    return replace(
        gpu,
        unit_shared_bytes=max(gpu.unit_shared_bytes, gpu.shared_bytes),
        unit_threads=max(gpu.unit_threads, gpu.max_threads),
    )


def check_present(gpu: Gpu) -> None:
    """Raise unless this machine has the device, and it can run all that may be built for the target."""
    found = _numbered(drivers.find_devices(gpu.kind), gpu.kind, gpu.index)
    # Metal's devices have no architecture, so there the name tells them apart.
    same = found.arch == gpu.arch if gpu.arch else gpu.name in ("", found.name)
    if not same:
        raise TargetError(
            f"the target is {gpu.arch or gpu.name}, but {gpu.kind} device {gpu.index} here is "
            f"{' '.join(filter(None, (found.name, found.arch)))}. To measure on it, use '{gpu.kind}'."
        )


def _ask_driver(kind: GpuKind, index: int | None) -> Gpu:
    try:
        devices = drivers.find_devices(kind)
    except TargetError as error:
        if kind in PORTABLE:
            return PORTABLE[kind]
        raise TargetError(
            f"{error}\n  To compile with no device, say which one it is for: {_ARCH_OPTION[kind]}."
        ) from error
    return _described(_numbered(devices, kind, index or 0))


def _numbered(devices: list[Limits], kind: GpuKind, index: int) -> Limits:
    if index >= len(devices):
        listed = ", ".join(f"{n} ({device.name})" for n, device in enumerate(devices))
        raise TargetError(f"there is no {kind} device {index} here. Choose a -device-index from: {listed}.")
    return devices[index]


def _architecture(kind: GpuKind, name: str) -> Gpu:
    known = ARCHITECTURES[kind]
    if kind == "cuda" and (capability := _capability(name)):
        name = f"sm_{capability}"
    if name.lower() not in known:
        raise TargetError(f"unknown {kind} processor '{name}'. Choose from: {', '.join(known)}.")
    return known[name.lower()]


def _capability(arch: str) -> int | None:
    """A suffix, as in sm_90a, is dropped: the toolchain adds it where a kernel needs it."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch.lower())
    if match and int(match[1]) < _OLDEST_CUDA:
        raise TargetError(
            f"{arch} is too old: CUDA's compiler builds for sm_{_OLDEST_CUDA} and later. "
            "Use the target 'opencl' on an older card."
        )
    return int(match[1]) if match else None


def _with_code_object(gpu: Gpu, options: TargetOptions) -> Gpu:
    triple = options.text("mtriple")
    if triple and not triple.startswith("amdgcn-amd-amdhsa"):
        raise unknown("ROCm triple", triple, ["amdgcn-amd-amdhsa"])
    ways = f"Choose -code-object-version from: {', '.join(map(str, _CODE_OBJECTS))}."
    for attribute in options.mattr:
        if "code-object" in attribute:
            raise TargetError(f"cannot make the old code objects that -mattr={attribute} asks for. {ways}")
        raise TargetError(f"ROCm takes no -mattr={attribute}: -mcpu settles its features. Remove the option.")
    version = options.number("code-object-version") or gpu.code_object
    if version not in _CODE_OBJECTS:
        raise TargetError(f"cannot make code objects of version {version}. {ways}")
    return replace(gpu, code_object=version)


def _narrowed(gpu: Gpu, options: TargetOptions) -> Gpu:
    limits: dict[str, int] = {}
    for option, name in _LIMITS.items():
        most = getattr(gpu, name)
        asked = options.number(option) or most
        if asked > most:
            raise TargetError(f"-{option}={asked} is more than {gpu.device} can do. Give {most} or less.")
        limits[name] = min(asked, limits.get(name, most))
    x, y, z = (min(n, limits["max_threads"]) for n in gpu.max_block)
    return replace(  # a warp stays as wide as the hardware makes it
        gpu,
        max_threads=limits["max_threads"],
        max_block=(x, y, z),
        shared_bytes=limits["shared_bytes"],
        unit_registers=limits["unit_registers"],
        max_arguments=limits["max_arguments"],
    )
