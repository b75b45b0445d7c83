"""The verbs and their flags."""

import argparse

from tilewright import __version__
from tilewright.cli.cluster_verbs import add_cluster_verbs
from tilewright.cli.evidence_verbs import add_evidence_verbs
from tilewright.cli.flags import (
    count,
    device,
    inputs_flag,
    json_flag,
    model_flags,
    scheduler_flags,
    seconds,
    target_flags,
)
from tilewright.cli.tuning_verbs import add_tuning_verbs

FORMS = ("graph", "kernels", "schedules", "loops", "source", "ptx", "llvm", "asm")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewright",
        description="Compile ONNX models into native code that is tuned for your CPU or GPU.",
        epilog="example: tilewright tune model.onnx, and then the command that it prints",
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    verbs = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def verb(name: str, summary: str, example: str, conflicts: str = "error") -> argparse.ArgumentParser:
        return verbs.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example: tilewright {example}",
            conflict_handler=conflicts,
        )

    add_tuning_verbs(verb)

    build = verb(
        "compile", "compile a model to a .tw file", "compile model.onnx --tuning-records model.jsonl"
    )
    model_flags(build, "an ONNX file")
    build.add_argument("-o", "--output", metavar="FILE", help="the file to write (default: MODEL.tw, here)")
    scheduler_flags(build, "compile for the device of this scheduler's workers")

    run = verb("run", "run a model", "run model.tw -i in.npz -o out.npz --print-time")
    model_flags(run, "an ONNX or .tw file")
    inputs_flag(run)
    run.add_argument(
        "-o", "--outputs", metavar="FILE", help="an .npz file to write, with keys output_0, ..., or an .npy"
    )
    run.add_argument(
        "--fill-mode",
        choices=("zeros", "ones", "random"),
        default="random",
        help="how to make the inputs that are not given (default: random)",
    )
    run.add_argument("--device", type=device, help="which GPU to run on, as in 1, cuda or cuda:1")
    run.add_argument("--print-time", action="store_true", help="print how long a run takes")
    run.add_argument("--profile", action="store_true", help="print each kernel's time against the roofline")
    run.add_argument("--print-top", type=count, metavar="N", help="print the first output's largest values")
    run.add_argument("--repeat", type=count, metavar="N", help="the runs to time (default: 10)")
    scheduler_flags(run, "run on a worker of this scheduler")

    summary = "build a library for C, C++ and Swift, which needs no Python"
    export = verb("export", summary, "export model.onnx --name model --output dist", conflicts="resolve")
    model_flags(export, "an ONNX or .tw file")
    export.add_argument(
        "--target",
        action="append",
        type=str.lower,
        help='cpu (the default), a GPU, c for portable source, or say "llvm -mcpu=x86-64-v3". '
        "Repeat it to carry code for several CPUs",
    )
    export.add_argument("--name", default="model", help="starts each symbol and file (default: model)")
    export.add_argument("-o", "--output", metavar="FOLDER", help="where to write (default: NAME, here)")
    export.add_argument(
        "--platform", help="linux-x86_64, linux-aarch64, macos-x86_64, macos-aarch64 or windows-x86_64"
    )
    export.add_argument("--frozen", action="store_true", help="write a GPU's bare kernels, and no library")

    inspect = verb("inspect", "show what is in a model", "inspect model.onnx --show loops")
    model_flags(inspect, "an ONNX or .tw file")
    inspect.add_argument("--show", choices=FORMS, help="print one of the compiler's forms of an ONNX model")

    add_evidence_verbs(verb)

    demo = verb("demo", "tune and run a built-in ResNet-18", "demo --time 30")
    demo.add_argument("--time", type=seconds, default=20.0, metavar="SECONDS", help="to tune (default: 20)")
    target_flags(demo)

    devices = verb(
        "devices", "list what this machine can run on, and what to install for the rest", "devices"
    )
    for scripted in (build, run, inspect, devices):
        json_flag(scripted)
    add_cluster_verbs(verb)
    return parser
