"""`tilewright compile`."""

import argparse
import os
from contextlib import closing

from tilewright.cli.files import onnx_model, result_path
from tilewright.cli.flags import is_remote
from tilewright.cli.options import options_of
from tilewright.cli.printing import print_json, tensors_json
from tilewright.driver import compile_program
from tilewright.runtime import write_program
from tilewright.select.records import identity
from tilewright.target import Device, parse_target


def execute(args: argparse.Namespace) -> None:
    path = result_path(args, args.output, ".tw")
    device, coverage = device_of(args), list[str]()
    program = compile_program(onnx_model(args), device, options_of(args), coverage.append)
    write_program(program, path)
    if args.json:
        print_json(
            {
                "output": path,
                "bytes": os.path.getsize(path),
                "device": device.device,
                "threads": device.threads,
                "inputs": tensors_json(program.inputs),
                "outputs": tensors_json(program.outputs),
                "coverage": "\n".join(coverage) or None,
            }
        )
        return
    where = identity(device.device, device.threads) + ("" if args.tuning_records else ", untuned")
    print(*coverage, f"Wrote {path} ({os.path.getsize(path) / 1e6:.1f} MB) for {where}.", sep="\n")


def device_of(args: argparse.Namespace) -> Device:
    """With a scheduler, what the target means on its workers."""
    if not is_remote(args):
        return parse_target(args.target, args.threads)
    from tilewright.cluster.remote_rig import connect

    with closing(connect(args.scheduler, args.target, args.threads, args.certificates)) as rig:
        return rig.device
