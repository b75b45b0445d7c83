"""The systems that a library can be built for, and the devices that an export's targets mean on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import TargetError
from tilewright.runtime.host import host_triple, platform
from tilewright.target import Device, Target, parse_target
from tilewright.target.options import read_options


@dataclass(frozen=True)
class Platform:
    system: str  # linux, macos or windows
    architecture: str
    triple: str  # LLVM's
    zig: str  # the same for zig, with the oldest system that the library loads on
    cpu: str  # to compile for when no CPU is named

    def __str__(self) -> str:
        return f"{self.system}-{self.architecture}"

    def shared(self, name: str) -> str:
        return {"linux": f"lib{name}.so", "macos": f"lib{name}.dylib", "windows": f"{name}.dll"}[self.system]


WEB = "web"  # which is no system: `web/` makes its files
PLATFORMS = {
    str(found): found
    for found in (
        Platform("linux", "x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.28", "x86-64-v3"),
        Platform("linux", "aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.28", "generic"),
        Platform("macos", "x86_64", "x86_64-apple-macosx11.0", "x86_64-macos.11.0", "x86-64-v3"),
        Platform("macos", "aarch64", "aarch64-apple-macosx11.0", "aarch64-macos.11.0", "apple-m1"),
        Platform("windows", "x86_64", "x86_64-pc-windows-gnu", "x86_64-windows-gnu", "x86-64-v3"),
    )
}


def named_platform(name: object) -> Platform:
    found = PLATFORMS.get(name.replace("arm64", "aarch64")) if isinstance(name, str) else None
    if found is None:
        raise TargetError(
            f"cannot export for the platform {name!r}. Choose from: {', '.join(PLATFORMS)}, {WEB}."
        )
    return found


def platform_of(triple: str) -> Platform:
    architecture, system = platform(triple)
    if architecture == "wasm32":
        raise TargetError(f"WebAssembly is exported for the platform {WEB!r}. Give that.")
    if "musl" in triple or "android" in triple or f"{system}-{architecture}" not in PLATFORMS:
        raise TargetError(
            f"cannot build a library for {triple}, only for {', '.join(PLATFORMS)}, with glibc on Linux. "
            "The target `c` gives source for any other tool chain."
        )
    return PLATFORMS[f"{system}-{architecture}"]


def devices_for(targets: Sequence[Target], platform: Platform | None, threads: int | None) -> list[Device]:
    devices = [_device(target, platform, threads) for target in targets]
    if not devices or (len(devices) > 1 and any(device.kind != "cpu" for device in devices)):
        raise TargetError("a library is for one GPU target, or for one or more CPUs. Export each apart.")
    return devices


def common_platform(triples: Sequence[str], wanted: Platform | None) -> Platform:
    """`triples` are those of the code for CPUs. A GPU has none, and its host may be anything."""
    found = dict.fromkeys([*map(platform_of, triples), *filter(None, [wanted])])
    if len(found) > 1:
        raise TargetError(
            f"a library is for one platform, but this one would be for {' and '.join(map(str, found))}. "
            "Compile for targets that agree with each other, and with the platform if one is given."
        )
    return next(iter(found), None) or platform_of(host_triple())


def _device(target: Target, platform: Platform | None, threads: int | None) -> Device:
    """A platform stands in for a missing triple, and for a missing CPU."""
    if platform is None or not isinstance(target, str | Mapping) or read_options(target).gpu:
        return parse_target(target, threads)
    options = read_options(target)
    fields = {"mtriple": platform.triple, **dict(options.pairs), "mattr": options.mattr}
    return parse_target({"mcpu": platform.cpu, **fields}, threads)
