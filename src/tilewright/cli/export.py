"""`tilewright export`."""

import argparse
import os
import shlex

from tilewright.cli.files import is_compiled
from tilewright.cli.options import options_of
from tilewright.deploy.job import export


def execute(args: argparse.Namespace) -> None:
    targets = args.target or ["cpu"]
    args.target = " ".join(targets)
    is_compiled(args)  # which refuses the flags that come too late, by their names
    folder = args.output or args.name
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
    print(
        f"Wrote {os.path.join(folder, '')}: {', '.join(sorted(p for p in os.listdir(folder) if p[0] != '.'))}"
    )
    if any(os.path.exists(os.path.join(folder, f"lib{args.name}.{suffix}")) for suffix in ("so", "dylib")):
        build = f'cc example.c -L. -l{args.name} -Wl,-rpath,"$PWD"'
        print(f"To try it: cd {shlex.quote(folder)} && {build} && ./a.out")
