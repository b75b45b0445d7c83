"""`tilewright devices`."""

import argparse
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.cli.printing import print_json
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.errors import Error
from tilewright.report.plots import counted
from tilewright.runtime.gpu import find_devices
from tilewright.runtime.gpu.program import GpuKind
from tilewright.target import Device, Gpu, parse_target
from tilewright.target.gpu import ARCHITECTURES
from tilewright.target.options import GPU_KINDS


@dataclass
class _BackEnd:
    kind: str
    devices: dict[str, Device] = field(default_factory=dict)  # by the target that names each
    compiles_for: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, target: str) -> "_BackEnd":
        try:
            self.devices[target] = parse_target(target)
        except Error as error:
            self.problems.append(f"Cannot use {target!r}: {error}")
        return self


def execute(args: argparse.Namespace) -> None:
    back_ends = itertools.chain([_BackEnd("cpu").add("cpu")], map(_back_end, GPU_KINDS))
    if args.json:
        print_json({"back_ends": [_as_json(found) for found in back_ends]})
    else:
        for found in back_ends:
            print(found.kind, *_indented(_described(found)), sep="\n", flush=True)


def _back_end(kind: GpuKind) -> _BackEnd:
    found = _BackEnd(kind)
    try:
        for index in range(len(find_devices(kind))):
            found.add(f"{kind} -device-index={index}" if index else kind)
    except Error as error:
        found.problems.append(f"Cannot run: {error}")
    if kind in ARCHITECTURES:
        try:
            compile_source("", next(iter(ARCHITECTURES[kind].values())))
            found.compiles_for = list(ARCHITECTURES[kind])
        except Error as error:
            found.problems.append(f"Cannot compile: {error}")
    return found


def _as_json(found: _BackEnd) -> dict[str, object]:
    devices = [
        {"target": target, "name": _title(x), "units": x.units if isinstance(x, Gpu) else x.threads}
        for target, x in found.devices.items()
    ]
    return vars(found) | {"devices": devices}


def _described(found: _BackEnd) -> Iterator[str]:
    for target, device in found.devices.items():
        yield from (f"--target {target!r}: {_title(device)}", _limits(device))
    yield from found.problems
    if found.compiles_for:
        yield f"Compiles for: {', '.join(found.compiles_for)}"


def _title(device: Device) -> str:
    return f"{device.name} {device.arch}".strip() if isinstance(device, Gpu) else device.device


def _limits(device: Device) -> str:
    if isinstance(device, Gpu):
        extras = [
            f"{'with' if device.float64 else 'no'} float64",
            *["tensor cores"] * bool(device.matrix_fma_per_cycle),
        ]
        return (
            f"{device.units} units, warps of {device.warp}, {device.max_threads} threads and "
            f"{device.shared_bytes >> 10} KiB shared in a block, {device.max_arguments} arguments, "
            f"{', '.join(extras)}"
        )
    threads = counted(device.threads, "thread")
    caches = ", ".join(str(nbytes >> 10) for nbytes in (device.l1, device.l2, device.l3))
    return f"{threads}, vectors of {device.vector_bytes} bytes, caches of {caches} KiB"


def _indented(paragraphs: Iterator[str]) -> Iterator[str]:
    for text in paragraphs:
        line = " ".join(text.split())
        yield textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
