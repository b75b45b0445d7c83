"""The command line: a thin face over the driver, with `tvmc`'s subcommands and flags.

In: a command's words. Out: files, text or JSON, and an exit status.

A subcommand's module declares its flags and runs it, and `SUBCOMMANDS` registers it. Every such module is
imported to build the parser, so it imports the rest of Tilewright only inside its functions. Help then waits
for nothing, and a `.tw` file never waits for the compiler or for ONNX.
"""

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from tilewright import __version__
from tilewright.activity import showing_progress
from tilewright.cli import bench, cache, chat, cluster, compile, demo, devices, inspect, report, run, tune
from tilewright.cli.flags import Subcommands
from tilewright.errors import Error, OpenInputsError, printable

SUBCOMMANDS = (  # in the order of the help
    tune.add_tune,
    tune.add_records,
    compile.add_compile,
    run.add_run,
    chat.add_chat,
    compile.add_export,
    inspect.add_inspect,
    report.add_report,
    bench.add_bench,
    demo.add_demo,
    devices.add_devices,
    cache.add_cache,
    cluster.add_scheduler,
    cluster.add_worker,
    cluster.add_certificates,
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewright",
        description="Compile ONNX models into native code that is tuned for your CPU or GPU.",
        epilog="example: tilewright tune model.onnx, and then the command that it prints",
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    # For the subcommands that lack these flags. `opened` is where a command keeps its model.
    parser.set_defaults(tuning_records=None, scheduler=None, certificates=None, show=None, opened=None)
    commands = Subcommands(parser, "command")
    for add in SUBCOMMANDS:
        add(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return reporting(lambda: args.execute(args))


def reporting(command: Callable[[], object]) -> int:
    """Run a command, and turn its errors and warnings into plain messages."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold characters that the encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), showing_progress():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            command()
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
    except OSError as error:
        if error.errno != errno.ENOSPC or error.filename:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _complain("error: cannot write the output, since its disk is full. Make room.")
        return 1
    return 0


def _complain(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)
