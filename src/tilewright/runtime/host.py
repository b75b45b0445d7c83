"""What this machine is, whether it can run a program, and how many threads it can keep busy."""

import ctypes
import functools
import numbers
import os
import sys
from collections.abc import Iterator, Set
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import InputError, TargetError

# LLVM reports few Arm features on Linux and none on macOS, so we ask the system.
# LLVM's name: (the flag in Linux's /proc/cpuinfo, the name under macOS's hw.optional.arm)
# macOS 11 has none of those names. It runs only on the M1, so what every Arm Mac has is not asked about.
ARM_FEATURES: dict[str, tuple[str, str | None]] = {
    "lse": ("atomics", None),
    "rdm": ("asimdrdm", None),
    "rcpc": ("lrcpc", None),
    "dotprod": ("asimddp", None),
    "fullfp16": ("asimdhp", None),
    "fp16fml": ("asimdfhm", None),
    "complxnum": ("fcma", None),
    "sha3": ("sha3", None),
    "bf16": ("bf16", "FEAT_BF16"),
    "i8mm": ("i8mm", "FEAT_I8MM"),
    "sve": ("sve", "FEAT_SVE"),
    "sve2": ("sve2", "FEAT_SVE2"),
    "sme": ("sme", "FEAT_SME"),
}

_LEAST_CAPACITY = 0.6  # of a core that is worth a thread, as a share of the fastest one's


def host_triple() -> str:
    return str(llvm.get_process_triple())


def architecture(triple: str) -> str:
    """A triple's first part, under one spelling."""
    name = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def platform(triple: str) -> tuple[str, str]:
    """The architecture and system: triples that agree on these can run each other's code."""
    systems = {"linux": "linux", "darwin": "macos", "macos": "macos", "windows": "windows"}
    return architecture(triple), next((name for word, name in systems.items() if word in triple), triple)


@functools.cache
def host_features() -> frozenset[str]:
    """LLVM's names for the instruction sets that this CPU has and its system allows."""
    if architecture(host_triple()) != "aarch64":
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    if sys.platform == "darwin":
        found = {name for name in ARM_FEATURES if not (key := macos_key(name)) or sysctl(key)}
    else:
        cpuinfo = Path("/proc/cpuinfo")
        flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
        found = {name for name, (flag, _) in ARM_FEATURES.items() if flag in flags}
    return frozenset({"fp-armv8", "neon", *found})


def macos_key(feature: str) -> str | None:
    """The setting that says whether a Mac has an Arm feature, unless they all have."""
    _, key = ARM_FEATURES.get(feature, (None, None))
    return key and f"hw.optional.arm.{key}"


def sysctl(name: str) -> int:
    """An integer setting of macOS, or 0 if it has none by that name."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    libc = ctypes.CDLL(None)
    libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def check_host(triple: str, features: tuple[str, ...]) -> None:
    """Refuse code that would die here on an illegal instruction."""
    advice = "Compile it again on this machine, or with a target that describes this machine."
    if platform(triple) != platform(host_triple()):
        raise TargetError(f"the model was built for {triple}, but this is {host_triple()}. {advice}")
    if missing := sorted(set(features) - host_features()):
        raise TargetError(
            f"the model needs instructions that this CPU ({llvm.get_host_cpu_name()}) lacks: "
            f"{', '.join(missing)}. {advice}"
        )


def available_threads() -> int:
    """The cores that we may run on, or fewer if a container's CPU quota says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def default_threads() -> int:
    """One for each physical performance core. A core's second thread has no arithmetic units of its own."""
    if sys.platform == "darwin":
        cores = sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")
    else:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = performance_cores(Path("/sys/devices"), affinity(0)) if affinity else 0
    available = available_threads()
    return min(cores or available, available)


def performance_cores(devices: Path, allowed: Set[int]) -> int:
    """How many physical cores of the fastest kinds these of Linux's processors are on."""
    cpus = {number: devices / f"system/cpu/cpu{number}" for number in allowed}
    fast = _listed(_read(devices / "cpu_core/cpus")) & allowed or allowed  # Intel's hybrids name theirs
    capacities = {number: int(_read(cpus[number] / "cpu_capacity") or 1) for number in fast}
    fast = {number for number in fast if capacities[number] >= _LEAST_CAPACITY * max(capacities.values())}
    return len({_read(cpus[number] / "topology/thread_siblings_list") or number for number in fast})


def _listed(text: str) -> set[int]:
    """Linux's list of processors, such as "0-3,8"."""
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def checked_threads(threads: object) -> int:
    """A thread count that a user gave, as an int."""
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise InputError(f"threads must be a whole number, 1 or more, not {threads!r}.")
    return int(threads)


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The quota in cores of each limited group that holds us, in cgroup v1 or v2."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # An ancestor's limit binds too, and a container sees its own group at the root.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            words = [word for file in files for word in _read(root / folder / file).split()]
            if len(words) == 2 and all(word.isdigit() for word in words):
                # Rounded down: a spinning worker spends quota, and a throttled one stalls the rest.
                yield max(1, int(words[0]) // int(words[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
