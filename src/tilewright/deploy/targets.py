"""From the targets and the platform that an export is given, to devices and the system that they are in."""

from collections.abc import Mapping, Sequence

from tilewright.deploy.platforms import Platform, platform_of
from tilewright.errors import TargetError
from tilewright.runtime.host import host_triple
from tilewright.target import Cpu, Device, Target, parse_target
from tilewright.target.options import read_options


def devices_for(targets: Sequence[Target], platform: Platform | None, threads: int | None) -> list[Device]:
    devices = [_device(target, platform, threads) for target in targets]
    if not devices or (len(devices) > 1 and not all(isinstance(device, Cpu) for device in devices)):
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
    if platform is None or not isinstance(target, str | Mapping) or (options := read_options(target)).gpu:
        return parse_target(target, threads)
    fields = {"mtriple": platform.triple, **dict(options.pairs), "mattr": options.mattr}
    return parse_target({"mcpu": platform.cpu, **fields}, threads)
