"""`tilewright devices`: list what this machine can run on and compile for."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tilewright.cli.flags import Subcommands, json_flag
from tilewright.cli.printing import print_json
from tilewright.errors import Error, plural

if TYPE_CHECKING:
    from tilewright.runtime.gpu.program import GpuKind


class _Summary(NamedTuple):
    name: str
    units: int
    limits: str


@dataclass
class _Survey:
    """What this machine has for one kind of device."""

    kind: str
    devices: dict[str, _Summary] = field(default_factory=dict)  # by the target that names each
    compiles_for: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, target: str) -> None:
        try:
            self.devices[target] = _summary(target)
        except Error as error:
            self.problems.append(f"Cannot use {target!r}: {error}")


def add_devices(commands: Subcommands) -> None:
    parser = commands.add(
        "devices", "list what this machine can run on, and what to install for the rest", "", _devices
    )
    json_flag(parser)


def _devices(args: argparse.Namespace) -> None:
    if args.json:
        print_json({"back_ends": [_as_json(found) for found in _surveys()]})
        return
    for found in _surveys():
        print(found.kind, *map(_indented, _described(found)), sep="\n", flush=True)


def _surveys() -> Iterator[_Survey]:
    """One at a time, so that each is printed before the next driver is asked."""
    from tilewright.target.options import GPU_KINDS

    cpu = _Survey("cpu")
    cpu.add("cpu")
    yield cpu
    yield from map(_survey_gpus, GPU_KINDS)


def _survey_gpus(kind: GpuKind) -> _Survey:
    from tilewright.codegen.gpu.toolchain import compile_source
    from tilewright.runtime.gpu import find_devices
    from tilewright.target.gpu import ARCHITECTURES

    found = _Survey(kind)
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


def _summary(target: str) -> _Summary:
    from tilewright.target import parse_target

    device = parse_target(target)
    if device.kind == "cpu":
        threads = plural(device.threads, "thread")
        caches = ", ".join(str(nbytes >> 10) for nbytes in (device.l1, device.l2, device.l3))
        limits = f"{threads}, vectors of {device.vector_bytes} bytes, caches of {caches} KiB"
        return _Summary(device.device, device.threads, limits)
    limits = (
        f"{device.units} units, warps of {device.warp}, {device.max_threads} threads and "
        f"{device.shared_bytes >> 10} KiB shared in a block, {device.max_arguments} arguments, "
        f"{'with' if device.float64 else 'no'} float64"
    )
    if device.matrix_fma_per_cycle:
        limits += ", tensor cores"
    return _Summary(f"{device.name} {device.arch}".strip(), device.units, limits)


def _as_json(found: _Survey) -> dict[str, object]:
    devices = [{"target": target, "name": x.name, "units": x.units} for target, x in found.devices.items()]
    return vars(found) | {"devices": devices}


def _described(found: _Survey) -> Iterator[str]:
    for target, device in found.devices.items():
        yield f"--target {target!r}: {device.name}"
        yield device.limits
    yield from found.problems
    if found.compiles_for:
        yield f"Compiles for: {', '.join(found.compiles_for)}"


def _indented(paragraph: str) -> str:
    line = " ".join(paragraph.split())
    return textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
