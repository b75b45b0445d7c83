"""From a target's text to a device. LLVM ends the process on a name it lacks, so all are checked here."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeAlias

from tilewright.errors import TargetError
from tilewright.runtime.host import architecture, available_threads, checked_threads, host_triple, platform
from tilewright.target import cpu
from tilewright.target.cpu import Cpu, PortableC
from tilewright.target.gpu import Gpu
from tilewright.target.known_cpus import CHIPS, GENERIC, Chip, detect_host
from tilewright.target.options import TargetOptions, read_options, unknown
from tilewright.target.parse_gpu import parse_gpu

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
        return dataclasses.replace(text, threads=threads or text.threads)
    if not isinstance(text, str | Mapping):
        raise TargetError(f"a target is a string such as 'cpu', or a dict, not {type(text).__name__}.")
    if is_portable(text):
        raise TargetError(
            "the target 'c' is source for another compiler, so it can only be exported: `tilewright export "
            "MODEL --target c --output DIR`. To compile, tune or run here, use the target 'cpu'."
        )
    options = read_options(text)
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
        threads=threads or cores or available_threads(),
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
