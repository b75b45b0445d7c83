"""`tilewright report`: write the HTML page about a model."""

import argparse
import os

from tilewright.cli.flags import Subcommands, device_of, inputs_flag, model_flags, options_of, output_flag
from tilewright.cli.printing import print_note
from tilewright.errors import InputError


def add_report(commands: Subcommands) -> None:
    parser = commands.add(
        "report",
        "write a page about a model's time, tuning, fusion, memory and kernels",
        "model.onnx --tuning-records model.jsonl -o model.html",
        _report,
    )
    model_flags(parser, "an ONNX or .pt2 file")
    inputs_flag(parser)
    output_flag(parser, "the page to write", ".html")


def _report(args: argparse.Namespace) -> None:
    from tilewright.cli.arrays import given_inputs, input_paths
    from tilewright.cli.files import opened_model, result_path
    from tilewright.report.findings import examine
    from tilewright.report.page import render
    from tilewright.runtime import write_atomically
    from tilewright.runtime.twfile import is_tw_file

    if is_tw_file(args.model):
        raise InputError(
            f"{args.model!r} is already compiled, and keeps no schedules. Give the ONNX file, "
            "or time this file's kernels with `tilewright run --profile`."
        )
    path = result_path(args, args.output, ".html", *input_paths(args))
    device, given = device_of(args), given_inputs(args)
    findings = examine(opened_model(args), device, options_of(args), given, print_note)
    if findings.not_run_because:
        print_note(f"warning: the page has no times, because {findings.not_run_because}")
    # A page gets passed around, so it names files without their folders.
    names = (name and os.path.basename(name) for name in (args.model, args.tuning_records))
    page = render(findings, *names).encode(errors="replace")
    write_atomically(path, [page])
    print(f"Wrote {path!r} ({len(page) / 1e6:.1f} MB). Open it in a browser.")
