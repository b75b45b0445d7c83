"""Which workers serve a target. Each says what the target means on its device, and only like ones serve."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import TargetError
from tilewright.runtime import Program
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.gpu.driver import check_device
from tilewright.runtime.host import check_host
from tilewright.select.records import identity
from tilewright.target import Cpu, Device, Gpu, Target, parse_target
from tilewright.target.options import read_options
from tilewright.target.parse_gpu import parse_gpu
from tilewright.tuning.rig import check_measurable

Demand: TypeAlias = Callable[[Device], Device]  # on a worker: from its device to the one to compile for


@dataclass(frozen=True)
class Offer:
    device: Device  # to compile for
    hardware: Device  # that it would run on


def described(device: Device) -> str:
    return identity(device.device, device.threads)


def hardware_of(device: Device) -> Device:
    """What this machine really has, where it runs code for the device."""
    return parse_target(
        f"{device.kind} -device-index={device.index}" if isinstance(device, Gpu) else "cpu", 1
    )


def for_target(target: Target, threads: int | None, own: Device) -> Device:
    """A bare kind, such as "cpu" or "cuda", is the worker's own device, and so is the name it announced."""
    if isinstance(target, Cpu | Gpu) or target == own.device:
        device = parse_target(target if isinstance(target, Cpu | Gpu) else own, threads)
    elif (options := read_options(target)).gpu != _kind(own):
        raise TargetError("it is another kind of device.")
    elif not options.pairs and options.tag in ("cpu", "llvm", options.gpu):
        device = parse_target(own, threads)
    elif options.gpu and isinstance(own, Gpu):
        device = parse_gpu(
            own.kind, replace(options, pairs=[("device-index", str(own.index)), *options.pairs])
        )
    else:
        device = parse_target(target, threads or options.number("num-cores") or own.threads)
    if _kind(device) != _kind(own):
        raise TargetError("it is another kind of device.")
    if isinstance(device, Gpu) and isinstance(own, Gpu) and device.index != own.index:
        raise TargetError(f"its -device-index is {own.index}.")
    with _only_the_cause():
        check_measurable(device)
    return _within_threads(device, own)


def for_program(program: Program | GpuProgram, threads: int | None, own: Device) -> Device:
    if isinstance(program, GpuProgram) and isinstance(own, Gpu) and program.kind == own.kind:
        with _only_the_cause():
            check_device(replace(program, device=own.index))
        return own
    if isinstance(program, GpuProgram) or isinstance(own, Gpu):
        raise TargetError("it is another kind of device.")
    with _only_the_cause():
        check_host(program.triple, program.features)
    return _within_threads(replace(own, threads=threads or min(program.threads, own.threads)), own)


def like_groups(offers: Mapping[str, Offer]) -> list[list[str]]:
    """The workers whose times compare with each other's, the most numerous first.

    Many chips can run code for an older one, so any that are the very chip asked for come alone.
    """
    exact = {worker: x for worker, x in offers.items() if x.device.device == x.hardware.device}
    groups: dict[Hashable, list[str]] = {}
    for worker, offer in sorted((exact or offers).items()):
        groups.setdefault(likeness(offer), []).append(worker)
    return sorted(groups.values(), key=len, reverse=True)


def likeness(offer: Offer) -> Hashable:
    return tuple(replace(x, index=0) if isinstance(x, Gpu) else x for x in (offer.device, offer.hardware))


def the_one_group(offers: Mapping[str, Offer]) -> list[str]:
    """Where the user can say which is meant, that is asked for. Otherwise the largest is taken."""
    chosen, *others = groups = like_groups(offers)
    devices = {described(offers[first].device): offers[first].device for first, *_ in groups}
    if len(devices) > 1:
        ways = (
            f"--target {x.device!r}" + f" --threads {x.threads}" * isinstance(x, Cpu)
            for x in devices.values()
        )
        raise TargetError(
            "the workers have unlike devices, whose times do not compare. Choose one:\n  " + "\n  ".join(ways)
        )
    if others:
        warnings.warn(
            f"left out {', '.join(worker for group in others for worker in group)}, whose hardware differs "
            f"from that of {chosen[0]}. Times from unlike devices do not compare.",
            stacklevel=2,
        )
    return chosen


@contextmanager
def _only_the_cause() -> Iterator[None]:
    """The advice in these errors is for someone who sits at the worker."""
    try:
        yield
    except TargetError as error:
        raise TargetError(f'it says "{str(error).partition(". ")[0]}".') from None


def _kind(device: Device) -> str | None:
    return device.kind if isinstance(device, Gpu) else None


def _within_threads(device: Device, own: Device) -> Device:
    if device.threads > own.threads:
        raise TargetError(f"it has fewer than {device.threads} threads. Lower --threads.")
    return device
