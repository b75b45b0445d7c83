"""Parse the command, run it, and turn errors and warnings into plain messages."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from tilewright.cli.parser import build_parser
from tilewright.cli.progress import showing_progress
from tilewright.errors import Error, OpenInputsError, printable


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), showing_progress():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            # Each verb's module is imported only now, so that help never waits for LLVM or ONNX.
            importlib.import_module(f"tilewright.cli.{args.command}").execute(args)
            sys.stdout.flush()
    except OpenInputsError as error:
        flags = [f'--input-shapes "{name}:[...]"' for name in error.shapes]
        flags += [f'--input-values "{name}:..."' for name in error.values]
        _complain(f"error: {error}\n  On the command line, give {printable(' and '.join(flags))}.")
        return 1
    except Error as error:
        _complain(f"error: {error}")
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


def _complain(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)
