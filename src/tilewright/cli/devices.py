"""`tilewright devices`."""

import argparse
import textwrap
from collections.abc import Iterator

from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.errors import Error
from tilewright.runtime.gpu import find_devices
from tilewright.runtime.gpu.program import GpuKind
from tilewright.target import Device, Gpu, parse_target
from tilewright.target.known_gpus import ARCHITECTURES
from tilewright.target.options import GPU_KINDS


def execute(args: argparse.Namespace) -> None:
    print("cpu", *_indented(_described("cpu")), sep="\n")
    for kind in GPU_KINDS:
        print(kind, *_indented(_back_end(kind)), sep="\n", flush=True)


def _back_end(kind: GpuKind) -> Iterator[str]:
    try:
        for index in range(len(find_devices(kind))):
            yield from _described(f"{kind} -device-index={index}" if index else kind)
    except Error as error:
        yield f"Cannot run: {error}"
    if kind in ARCHITECTURES:
        try:
            compile_source("", next(iter(ARCHITECTURES[kind].values())))
            yield f"Compiles for: {', '.join(ARCHITECTURES[kind])}"
        except Error as error:
            yield f"Cannot compile: {error}"


def _described(target: str) -> Iterator[str]:
    try:
        device = parse_target(target)
    except Error as error:
        yield f"Cannot use {target!r}: {error}"
    else:
        title = f"{device.name} {device.arch}".strip() if isinstance(device, Gpu) else device.device
        yield f"--target {target!r}: {title}"
        yield _limits(device)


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
    caches = ", ".join(str(nbytes >> 10) for nbytes in (device.l1, device.l2, device.l3))
    return f"{device.threads} threads, vectors of {device.vector_bytes} bytes, caches of {caches} KiB"


def _indented(paragraphs: Iterator[str]) -> Iterator[str]:
    for text in paragraphs:
        yield textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
