"""Which workers serve a target. Each says what the target means on its device, and only like ones serve."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TypeAlias

from tilewright.errors import TargetError, warn
from tilewright.runtime import AnyProgram
from tilewright.select.records import identity
from tilewright.target import Cpu, Device, Gpu, Target, parse_target
from tilewright.target.options import read_options
from tilewright.target.parse import parse_gpu
from tilewright.tuning.timing import timer_for

Demand: TypeAlias = Callable[[Device], Device]  # on a worker: from its device to the one to compile for

_ANOTHER_KIND = "it is another kind of device."


@dataclass(frozen=True)
class Offer:
    device: Device  # to compile for
    hardware: Device  # that it would run on


def described(device: Device) -> str:
    return identity(device.device, device.threads)


def for_target(target: Target, threads: int | None, own: Device) -> Device:
    """A bare kind, such as "cpu" or "cuda", is the worker's own device, and so is the name it announced."""
    timer = timer_for(own)
    if isinstance(target, Cpu | Gpu):
        device = parse_target(target, threads)
    elif target == own.device:
        device = parse_target(own, threads)
    elif (options := read_options(target)).gpu != timer.gpu:
        raise TargetError(_ANOTHER_KIND)
    elif not options.pairs and options.tag in ("cpu", "llvm", options.gpu):
        device = parse_target(own, threads)
    elif timer.gpu:
        pairs = [("device-index", str(timer.ordinal)), *options.pairs]
        device = parse_gpu(timer.gpu, replace(options, pairs=pairs))
    else:
        device = parse_target(target, threads or options.number("num-cores") or own.threads)
    wanted = timer_for(device)
    if wanted.gpu != timer.gpu:
        raise TargetError(_ANOTHER_KIND)
    if wanted.ordinal != timer.ordinal:
        raise TargetError(f"its -device-index is {timer.ordinal}.")
    with _only_the_cause():
        wanted.check_present()
    return _within_threads(device, own)


def for_program(program: AnyProgram, threads: int | None, own: Device) -> Device:
    timer = timer_for(own)
    if program.kind != (timer.gpu or "cpu"):
        raise TargetError(_ANOTHER_KIND)
    with _only_the_cause():
        device = timer.device_for(program, threads)
    return _within_threads(device, own)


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
    """All that is known of it, except which of a machine's GPUs it is."""
    return tuple(tuple((asdict(x) | {"index": 0}).values()) for x in (offer.device, offer.hardware))


def the_one_group(offers: Mapping[str, Offer]) -> list[str]:
    """Where the user can say which is meant, that is asked for. Otherwise the largest is taken."""
    chosen, *others = groups = like_groups(offers)
    devices = {described(offers[first].device): offers[first].device for first, *_ in groups}
    if len(devices) > 1:
        ways = (
            f"--target {x.device!r}" if timer_for(x).gpu else f"--target {x.device!r} --threads {x.threads}"
            for x in devices.values()
        )
        raise TargetError(
            "the workers have unlike devices, whose times do not compare. Choose one:\n  " + "\n  ".join(ways)
        )
    if others:
        warn(
            f"left out {', '.join(worker for group in others for worker in group)}, whose hardware differs "
            f"from that of {chosen[0]}. Times from unlike devices do not compare."
        )
    return chosen


@contextmanager
def _only_the_cause() -> Iterator[None]:
    """The advice in these errors is for someone who sits at the worker."""
    try:
        yield
    except TargetError as error:
        raise TargetError(f'it says "{str(error).partition(". ")[0]}".') from None


def _within_threads(device: Device, own: Device) -> Device:
    if device.threads > own.threads:
        raise TargetError(f"it has fewer than {device.threads} threads. Lower --threads.")
    return device
