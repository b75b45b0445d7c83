"""Parse the command, run it, and turn errors and warnings into plain messages."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from tilewright.cli.parser import build_parser
from tilewright.errors import Error, OpenInputsError


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            # Each verb's module is imported only now, so that help never waits for LLVM or ONNX.
            importlib.import_module(f"tilewright.cli.{args.command}").execute(args)
            sys.stdout.flush()
    except OpenInputsError as error:
        flags = [f'--input-shapes "{name}:[...]"' for name in error.shapes]
        flags += [f'--input-values "{name}:..."' for name in error.values]
        print(f"error: {error}\n  On the command line, give {' and '.join(flags)}.", file=sys.stderr)
        return 1
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: out of memory. Try smaller input shapes.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tilewright inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
