"""`tilewright compile`."""

import argparse
import os

from tilewright.cli.files import output_path
from tilewright.cli.options import options_of
from tilewright.driver import compile_program
from tilewright.runtime import write_program
from tilewright.target import parse_target
from tilewright.tuning.records import identity


def execute(args: argparse.Namespace) -> None:
    path = output_path(args.output, ".tw", args.model, args.tuning_records)
    device = parse_target(args.target, args.threads)
    write_program(compile_program(args.model, device, options_of(args)), path)
    where = identity(device.device, device.threads)
    state = "" if args.tuning_records else ", untuned"
    print(f"Wrote {path} ({os.path.getsize(path) / 1e6:.1f} MB) for {where}{state}.")
