"""`tilewright report`."""

import argparse
import os
import sys

from tilewright.cli.arrays import given_inputs, input_paths
from tilewright.cli.files import onnx_model, result_path
from tilewright.cli.options import options_of
from tilewright.errors import InputError
from tilewright.report.findings import examine
from tilewright.report.page import render
from tilewright.runtime import write_atomically
from tilewright.runtime.twfile import is_tw_file
from tilewright.target import parse_target


def execute(args: argparse.Namespace) -> None:
    if is_tw_file(args.model):
        raise InputError(
            f"{args.model!r} is already compiled, and keeps no schedules. Give the ONNX file, "
            "or time this file's kernels with `tilewright run --profile`."
        )
    path = result_path(args, args.output, ".html", *input_paths(args))
    device, given = parse_target(args.target, args.threads), given_inputs(args)
    findings = examine(
        onnx_model(args), device, options_of(args), given, lambda text: print(text, file=sys.stderr)
    )
    if findings.not_run_because:
        print(f"warning: the page has no times, because {findings.not_run_because}", file=sys.stderr)
    # A page gets passed around, so it names files without their folders.
    names = (name and os.path.basename(name) for name in (args.model, args.tuning_records))
    page = render(findings, *names).encode(errors="replace")
    write_atomically(path, [page])
    print(f"Wrote {path!r} ({len(page) / 1e6:.1f} MB). Open it in a browser.")
