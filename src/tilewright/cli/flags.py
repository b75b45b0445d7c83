"""The flags that several verbs share, and how their values are read."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from tilewright.cli.by_name import SHAPES, VALUES
from tilewright.errors import InputError

Verb: TypeAlias = Callable[[str, str, str], argparse.ArgumentParser]  # from a name, a summary and an example

_BY_NAME = {"--input-shapes": SHAPES, "--input-values": VALUES}


def model_flags(parser: argparse.ArgumentParser, what: str, records: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help=what)
    target_flags(parser)
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("float32", "float16"),
        default="float32",
        help="float16 stores a float32 model in half precision on a GPU, and still sums in float32",
    )
    for flag, syntax in _BY_NAME.items():
        kind = flag.removeprefix("--input-").upper()
        parser.add_argument(flag, nargs=1, action=_AddByName, metavar=kind, help=f'as in "{syntax.example}"')
    parser.add_argument(
        "--no-winograd", dest="winograd", action="store_false", help="keep convolutions direct"
    )
    if records:
        parser.add_argument("--tuning-records", metavar="FILE", help="records that `tune` wrote")


def target_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        type=str.lower,
        default="cpu",
        help='cpu (the default), cuda, metal, rocm, opencl, or say "llvm -mcpu=znver3"',
    )
    parser.add_argument("--threads", type=count, metavar="N", help="threads to use (default: all available)")


def inputs_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="an .npz file with inputs by name, an .npy file, or NAME=FILE.npy. It may be repeated, "
        "and the other inputs are made up",
    )


def json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def scheduler_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help=f"{purpose}, as in tcp://127.0.0.1:8786")
    certificates_flag(parser)


def is_remote(args: argparse.Namespace) -> bool:
    if args.scheduler is None and args.certificates is not None:
        raise InputError("certificates are for a scheduler: give its address too, with --scheduler.")
    return args.scheduler is not None


def certificates_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--certificates", metavar="FOLDER", help="for mutual TLS: what `tilewright certificates` wrote"
    )


class _AddByName(argparse.Action):
    """The flag may be repeated."""

    def __call__(
        self, parser: object, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        try:
            found = _BY_NAME[self.option_strings[0]].read(values[0], getattr(args, self.dest) or {})
        except InputError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(args, self.dest, found)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def device(text: str) -> tuple[str | None, int | None]:
    """A kind, an ordinal or both. `cl` is tvmc's name for OpenCL."""
    match = re.fullmatch(r"(?:(cpu|cuda|rocm|metal|opencl|cl)(?::|$))?([0-9]{1,9})?", text.lower())
    if not (match and text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as 1, cuda or cuda:1")
    return "opencl" if match[1] == "cl" else match[1], int(match[2]) if match[2] else None


def tasks(text: str) -> list[int] | Literal["list"]:
    """As tvmc's: numbers and inclusive ranges, or the word "list"."""
    if text.strip().lower() == "list":
        return "list"
    found: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)
        if not (match and (span := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise argparse.ArgumentTypeError(f"cannot read {part!r}. Give numbers as in 0,2-4, or say list")
        found.update(span)
    return sorted(found)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
