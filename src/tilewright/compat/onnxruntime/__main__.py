"""Run a program with Tilewright in ONNX Runtime's place, with no edit to it."""

import argparse
import os
import runpy
import sys

from tilewright.compat.onnxruntime import install
from tilewright.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tilewright.compat.onnxruntime", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--fallback", action="store_true", help="give ONNX Runtime the models that we refuse")
    parser.add_argument("-m", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, and then its own arguments")
    args = parser.parse_args()
    program = args.program[0]
    if not (args.m or os.path.exists(program)):
        parser.error(f"the script {program!r} does not exist. For a module, put -m before its name.")
    try:
        install(fallback=args.fallback)
    except Error as error:
        parser.error(str(error))
    sys.argv = sys.argv[-len(args.program) :]
    if args.m:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
