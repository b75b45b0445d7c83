"""`tilewright compile` and `tilewright export`: a model to a `.tw` file, or to a library."""

import argparse
import os

from tilewright.cli import flags
from tilewright.cli.printing import ports_json, print_json, print_note, shell_word


def add_compile(commands: flags.Subcommands) -> None:
    parser = commands.add(
        "compile", "compile a model to a .tw file", "model.onnx --tuning-records model.jsonl", _compile
    )
    flags.model_flags(parser, "an ONNX or .pt2 file")
    flags.output_flag(parser, "the file to write", ".tw")
    flags.scheduler_flags(parser, "compile for the device of this scheduler's workers")
    flags.json_flag(parser)


def _compile(args: argparse.Namespace) -> None:
    from tilewright.cli.files import opened_model, result_path
    from tilewright.driver import compile_program
    from tilewright.runtime import write_program
    from tilewright.select.records import identity

    path = result_path(args, args.output, ".tw")
    device, coverage = flags.device_of(args), list[str]()
    program = compile_program(opened_model(args), device, flags.options_of(args), coverage.append)
    write_program(program, path)
    nbytes = os.path.getsize(path)
    if args.json:
        fields = {"output": path, "bytes": nbytes, "device": device.device, "threads": device.threads}
        print_json({**fields, **ports_json(program), "coverage": "\n".join(coverage) or None})
        return
    where = identity(device.device, device.threads) + ("" if args.tuning_records else ", untuned")
    print(*coverage, f"Wrote {path} ({nbytes / 1e6:.1f} MB) for {where}.", sep="\n")


def add_export(commands: flags.Subcommands) -> None:
    parser = commands.add(
        "export",
        "build a library for C, C++ and Swift, or for the web, which needs no Python",
        "model.onnx --name model --output dist",
        _export,
    )
    parser.add_argument("model", metavar="MODEL", help="an ONNX or .tw file")
    flags.threads_flag(parser)
    flags.option_flags(parser)
    parser.add_argument(
        "--target",
        action="append",
        type=str.lower,
        help='cpu (the default), a GPU, c for portable source, or say "llvm -mcpu=x86-64-v3". '
        "Repeat it to carry code for several CPUs",
    )
    parser.add_argument("--name", default="model", help="starts each symbol and file (default: model)")
    parser.add_argument("-o", "--output", metavar="FOLDER", help="where to write (default: NAME, here)")
    parser.add_argument(
        "--platform", help="web, linux-x86_64, linux-aarch64, macos-x86_64, macos-aarch64 or windows-x86_64"
    )
    parser.add_argument("--frozen", action="store_true", help="write a GPU's bare kernels, and no library")


def _export(args: argparse.Namespace) -> None:
    from tilewright.cli.files import is_compiled
    from tilewright.deploy.folder import checked_folder, exported_files
    from tilewright.deploy.job import export

    targets = args.target or ["cpu"]
    args.target = " ".join(targets)
    compiled = is_compiled(args)  # for a .tw file, this refuses the compiler's flags by name
    folder = args.output or args.name
    if "windows" in f"{args.platform} {args.target}":
        print_note("The first export for Windows takes minutes, as zig builds a C library for it.")
    export(
        args.model,
        folder,
        name=args.name,
        target=targets,
        platform=args.platform,
        frozen=args.frozen,
        threads=args.threads,
        **vars(flags.options_of(args)),
    )
    written = exported_files(checked_folder(folder), args.name)
    print(f"Wrote to {folder}: {', '.join(dict.fromkeys(path.split('/')[0] for path in written))}")
    if "index.html" in written:
        print(f"To try it: python -m http.server --bind 127.0.0.1 -d {shell_word(folder)}")
    if f"lib{args.name}.a" in written and targets == ["cpu"] and not args.platform:
        if not compiled:
            print("It needs every instruction set of this CPU. For other machines, give --platform.")
        build = f'cc example.c -L. -l{args.name} -Wl,-rpath,"$PWD"'
        print(f"To try it: cd {shell_word(folder)} && {build} && ./a.out")
