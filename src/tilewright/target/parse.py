"""From a target's text to a device. LLVM ends the process on a name it lacks, so all are checked here."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, TypeAlias

from tilewright.errors import TargetError, warn
from tilewright.runtime import gpu as drivers
from tilewright.runtime.gpu.driver import Limits
from tilewright.runtime.gpu.program import GpuKind
from tilewright.runtime.host import architecture, checked_threads, default_threads, host_triple, platform
from tilewright.target import cpu
from tilewright.target.cpu import Cpu, PortableC, WebAssembly
from tilewright.target.gpu import ARCHITECTURES, PORTABLE, Gpu
from tilewright.target.known_cpus import CHIPS, GENERIC, Chip, detect_host
from tilewright.target.options import GPU_TAGS, WASM, TargetOptions, read_options, unknown

_CODE_OBJECTS = (4, 5, 6)
_OLDEST_CUDA = 75
_AMD_CHIP = re.compile(r"gfx([89]|1\d)[0-9a-f]{2}")  # earlier ones have no shuffles
_ARCH_OPTION = {"cuda": "-arch=sm_80, or a tag such as nvidia/nvidia-t4", "rocm": "-mcpu=gfx906"}
_LIMITS = {  # TVM's option: our field
    "max_num_threads": "max_threads",
    "max_threads_per_block": "max_threads",
    "max_shared_memory_per_block": "shared_bytes",
    "registers_per_block": "unit_registers",
    "max_function_args": "max_arguments",
    "thread_warp_size": "warp",
}

Device: TypeAlias = Cpu | Gpu
Target: TypeAlias = str | Mapping[str, object] | Device

_TRIPLE = re.compile(
    r"(?P<architecture>x86_64|amd64|aarch64|arm64)(-(?P<vendor>unknown|pc|apple|none))?"
    r"-(?P<system>linux(-gnu|-musl|-android\d*)?|(darwin|macosx?)(\d+(\.\d+){0,2})?|windows(-msvc|-gnu)?)"
)
_COMMON_TRIPLES = ("x86_64-linux-gnu", "aarch64-linux-gnu", "x86_64-apple-darwin", "arm64-apple-darwin")


def parse_target(text: Target = "cpu", threads: int | None = None) -> Device:
    """Read "cpu" (this machine), "llvm -mcpu=NAME -mtriple=T -mattr=+a,-b -num-cores=N", a GPU, or a tag.

    The options may also be JSON text or a dict. `threads` overrides a CPU's own count.
    """
    if threads is not None:
        threads = checked_threads(threads)
    if isinstance(text, Gpu):
        return text
    if isinstance(text, Cpu):
        return replace(text, threads=threads or text.threads)
    if not isinstance(text, str | Mapping):
        raise TargetError(f"a target is a string such as 'cpu', or a dict, not {type(text).__name__}.")
    if is_portable(text):
        raise TargetError(
            "the target 'c' is source for another compiler, so it can only be exported: `tilewright export "
            "MODEL --target c --output DIR`. To compile, tune or run here, use the target 'cpu'."
        )
    options = read_options(text)
    if options.tag == WASM:
        return _parse_wasm(options, threads)
    return parse_gpu(options.gpu, options) if options.gpu else _parse_cpu(options, threads)


def is_portable(target: object) -> bool:
    return isinstance(target, str) and target.lower().split()[:1] == ["c"]


def parse_portable(target: str) -> PortableC:
    """The target "c". With -mcpu=NAME, it has that CPU's registers and caches."""
    given = dict(read_options(f"llvm {target.strip()[1:]}").pairs)
    if others := [f"-{key}" for key in given if key != "mcpu"]:
        raise TargetError(f"the target 'c' takes only -mcpu=NAME, which sizes its tiles. Remove {others[0]}.")
    if not given:
        return PortableC()
    like = _parse_cpu(read_options(given), threads=1)
    sizes = ("vector_bytes", "vector_registers", "fma_per_cycle", "l1", "l2", "l3")
    return PortableC(**{name: getattr(like, name) for name in sizes})


def _parse_wasm(options: TargetOptions, threads: int | None) -> WebAssembly:
    others = [key for key, _ in options.pairs if key not in ("mattr", "num-cores")]
    if others or not {*options.mattr} <= {"+relaxed-simd", "-relaxed-simd"}:
        raise TargetError("the target 'wasm' takes only -num-cores=N and -mattr=-relaxed-simd.")
    device = WebAssembly(threads=threads or options.number("num-cores") or WebAssembly.threads)
    return device.without_relaxed_simd() if options.mattr[-1:] == ("-relaxed-simd",) else device


def _parse_cpu(options: TargetOptions, threads: int | None) -> Cpu:
    mtriple, cores = options.text("mtriple"), options.number("num-cores")
    triple = _full_triple(mtriple) if mtriple else None
    name, chip = _choose_chip(options.text("mcpu"), triple)
    enabled, flags = _apply_attributes(chip, options.mattr)
    unit = cpu.vector_unit(enabled)
    # An x86 core has two FMA ports at most, however narrow the vectors. Without FMA, an add and a
    # multiply take one each.
    x86_ports = 2 if "fma" in enabled else 1
    ports = 4 if chip.architecture == "aarch64" else x86_ports
    return Cpu(
        triple=triple or _implied_triple(name, chip),
        name=name,
        features=flags,
        vector_bytes=unit.bytes,
        vector_registers=unit.registers,
        fma_per_cycle=float(min(max(chip.fma_bytes / unit.bytes, 1), ports)),
        l1=chip.l1,
        l2=chip.l2,
        l3=chip.l3,
        threads=threads or cores or default_threads(),
    )


def _full_triple(text: str) -> str:
    """With its vendor: LLVM reads the parts by position."""
    if text == host_triple():
        return text
    match = _TRIPLE.fullmatch(text.lower())
    if not match:
        raise unknown("triple", text, _COMMON_TRIPLES)
    vendor = match["vendor"] or ("apple" if platform(match[0])[1] == "macos" else "unknown")
    return f"{architecture(match['architecture'])}-{vendor}-{match['system']}"


def _implied_triple(name: str, chip: Chip) -> str:
    if chip.architecture == architecture(host_triple()):
        return host_triple()
    return f"{chip.architecture}-{'apple-darwin' if name.startswith('apple') else 'unknown-linux-gnu'}"


def _choose_chip(mcpu: str | None, triple: str | None) -> tuple[str, Chip]:
    triple_or_host = triple or host_triple()
    foreign = platform(triple_or_host) != platform(host_triple())
    default = "generic" if foreign else "native"
    name = (mcpu or default).lower()
    if name == "generic":
        name = GENERIC.get(architecture(triple_or_host), name)
    if name != "native" and name not in CHIPS:
        raise unknown("CPU", name, CHIPS)
    name, chip = detect_host() if name == "native" else (name, CHIPS[name])
    if triple and chip.architecture != architecture(triple):
        raise TargetError(
            f"CPU '{name}' is {chip.architecture}, but the triple is {triple}. Change one, or drop -mtriple."
        )
    return name, chip


def _apply_attributes(chip: Chip, attributes: tuple[str, ...]) -> tuple[frozenset[str], tuple[str, ...]]:
    """The instruction sets that end up enabled, and the flags that tell LLVM exactly that."""
    family = chip.architecture
    known, bundles = cpu.INSTRUCTION_SETS[family], cpu.BUNDLES[family]
    enabled = cpu.with_prerequisites(family, chip.instruction_sets)
    # LLVM's tuning for Intel would split every 512-bit vector in two.
    others = {"prefer-256-bit": "-"} if family == "x86_64" else {}
    for attribute in attributes:
        sign, name = (attribute[0], attribute[1:]) if attribute[0] in "+-" else ("+", attribute)
        if name in cpu.PASSED_ON[family]:
            others[name] = sign
        elif name in known and sign == "-":
            enabled = cpu.without(family, enabled, name)
        elif name in known or (name in bundles and sign == "+"):
            enabled = cpu.with_prerequisites(family, [*enabled, *bundles.get(name, [name])])
        else:
            raise unknown(f"{family} attribute", name, [*known, *cpu.PASSED_ON[family]])
    if cpu.BASELINE[family] not in enabled:
        raise TargetError(f"{family} code needs {cpu.BASELINE[family]}, which -mattr turns off.")
    # The instruction sets come last, so that nothing implied by the others overrides them.
    signs = others | {name: "+" if name in enabled else "-" for name in known}
    return enabled, tuple(sign + name for name, sign in signs.items())


def parse_gpu(kind: GpuKind, options: TargetOptions) -> Gpu:
    """Only a bare kind, such as "cuda", asks the driver."""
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
    if name.lower() in known:
        return known[name.lower()]
    if kind == "rocm" and _AMD_CHIP.fullmatch(name.lower()):
        return _like_nearest(name.lower())
    others = ", or any other from gfx8 on that the compiler knows" if kind == "rocm" else ""
    raise TargetError(f"unknown {kind} processor '{name}'. Choose from: {', '.join(known)}{others}.")


def _like_nearest(chip: str) -> Gpu:
    """One of AMD's is taken to be like the nearest that we know, with the shared memory that all have."""
    nearest = min(ARCHITECTURES["rocm"].values(), key=lambda x: abs(int(x.arch[3:], 16) - int(chip[3:], 16)))
    return replace(nearest, arch=chip, shared_bytes=64 << 10)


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
        if attribute.lstrip("+-") != "code-object-v3":
            raise TargetError(
                f"ROCm takes no -mattr={attribute}: -mcpu settles its features. Remove the option."
            )
    version = options.number("code-object-version") or gpu.code_object
    if version not in _CODE_OBJECTS:
        raise TargetError(f"cannot make code objects of version {version}. {ways}")
    if options.mattr:
        warn(f"-mattr={options.mattr[0]} has no effect: the code object is of version {version}. {ways}")
    return replace(gpu, code_object=version)


def _narrowed(gpu: Gpu, options: TargetOptions) -> Gpu:
    limits: dict[str, Any] = {}
    for option, name in _LIMITS.items():
        most = getattr(gpu, name)
        asked = options.number(option) or most
        if asked > most:
            raise TargetError(f"-{option}={asked} is more than {gpu.device} can do. Give {most} or less.")
        limits[name] = min(asked, limits.get(name, most))
    del limits["warp"]  # it stays as wide as the hardware makes it
    x, y, z = (min(n, limits["max_threads"]) for n in gpu.max_block)
    return replace(gpu, max_block=(x, y, z), **limits)
