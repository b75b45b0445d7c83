"""`tilewright compile`."""

import argparse
import os
from contextlib import closing

from tilewright.cli.files import output_path
from tilewright.cli.flags import is_remote
from tilewright.cli.options import options_of
from tilewright.driver import compile_program
from tilewright.runtime import write_program
from tilewright.target import Device, parse_target
from tilewright.tuning.records import identity


def execute(args: argparse.Namespace) -> None:
    path = output_path(args.output, ".tw", args.model, args.tuning_records)
    device = device_of(args)
    write_program(compile_program(args.model, device, options_of(args), report=print), path)
    where = identity(device.device, device.threads)
    state = "" if args.tuning_records else ", untuned"
    print(f"Wrote {path} ({os.path.getsize(path) / 1e6:.1f} MB) for {where}{state}.")


def device_of(args: argparse.Namespace) -> Device:
    """With a scheduler, what the target means on its workers."""
    if not is_remote(args):
        return parse_target(args.target, args.threads)
    from tilewright.cluster import connect

    with closing(connect(args.scheduler, args.target, args.threads, args.certificates)) as rig:
        return rig.device
