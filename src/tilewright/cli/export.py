"""`tilewright export`."""

import argparse
import sys

from tilewright.cli.files import is_compiled
from tilewright.cli.options import options_of
from tilewright.cli.printing import shell_word
from tilewright.deploy.folder import checked_folder, exported_files
from tilewright.deploy.job import export


def execute(args: argparse.Namespace) -> None:
    targets = args.target or ["cpu"]
    args.target = " ".join(targets)
    compiled = is_compiled(args)  # which refuses the flags that come too late, by their names
    folder = args.output or args.name
    if "windows" in f"{args.platform} {args.target}":
        print(
            "The first export for Windows takes minutes, as zig builds a C library for it.", file=sys.stderr
        )
    export(
        args.model,
        folder,
        name=args.name,
        target=targets,
        platform=args.platform,
        frozen=args.frozen,
        threads=args.threads,
        **vars(options_of(args)),
    )
    written = exported_files(checked_folder(folder), args.name)
    print(f"Wrote to {folder}: {', '.join(dict.fromkeys(path.split('/')[0] for path in written))}")
    if f"lib{args.name}.a" in written and targets == ["cpu"] and not args.platform:
        if not compiled:
            print("It needs every instruction set of this CPU. For other machines, give --platform.")
        build = f'cc example.c -L. -l{args.name} -Wl,-rpath,"$PWD"'
        print(f"To try it: cd {shell_word(folder)} && {build} && ./a.out")
