"""Run a program with Tilewright in ONNX Runtime's place, with no edit to it."""

import argparse
import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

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
    if not (args.m or sys.flags.safe_path):
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    if args.m:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif not program.endswith(".py"):
        runpy.run_path(program, run_name="__main__")
    else:  # in a module that outlasts the script, for its threads and for what runs at exit
        loader = SourceFileLoader("__main__", os.path.abspath(program))
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module).update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))


if __name__ == "__main__":
    main()
