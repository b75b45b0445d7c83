"""How a subcommand is added, the flags that several share, and how their values are read."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import InputError

if TYPE_CHECKING:
    from tilewright.options import Options
    from tilewright.target import Device


class Subcommands:
    """The subcommands of a parser. Parsing stores the chosen one's name in `dest`."""

    def __init__(self, parser: argparse.ArgumentParser, dest: str) -> None:
        self._parsers = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())

    def add(
        self,
        name: str,
        summary: str,
        example: str,
        execute: Callable[[argparse.Namespace], None] | None = None,
    ) -> argparse.ArgumentParser:
        """`example` is the words after the name. One that has subcommands of its own has no `execute`."""
        parser = self._parsers.add_parser(name, help=summary, description=summary)
        parser.epilog = f"example: {parser.prog} {example}".rstrip()
        parser.set_defaults(execute=execute)
        return parser


def option_flags(parser: argparse.ArgumentParser, records: bool = True, tolerance: bool = True) -> None:
    """A flag for each field of `Options`. `given_options` spells them out again."""
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("float32", "float16", "bfloat16", "int16"),
        default="float32",
        help="cheaper arithmetic for a float32 model: int16 is the fastest on a CPU, and float16 on a GPU",
    )
    parser.set_defaults(tolerance=None)
    if tolerance:
        purpose = "the error that tuned arithmetic may have, as in 1e-2"
        parser.add_argument("--tolerance", type=float, metavar="ERROR", help=purpose)
    for flag, metavar, syntax in (("--input-shapes", "SHAPES", SHAPES), ("--input-values", "VALUES", VALUES)):
        example = f'as in "{syntax.example}"'
        parser.add_argument(flag, action=_AddByName, const=syntax, metavar=metavar, help=example)
    parser.add_argument(
        "--no-winograd", dest="winograd", action="store_false", help="keep convolutions direct"
    )
    if records:
        parser.add_argument("--tuning-records", metavar="FILE", help="records that `tune` wrote")


def options_of(args: argparse.Namespace) -> Options:
    from tilewright.options import OptionKeywords, Options

    keywords = {name: getattr(args, name) for name in OptionKeywords.__annotations__}
    return Options(records=args.tuning_records, **keywords)


def given_options(args: argparse.Namespace) -> dict[str, list[str]]:
    """The flags for the compiler that are not at their defaults, each with the words that follow it."""
    given: dict[str, list[str]] = {}
    if args.target.strip() != "cpu":
        given["--target"] = [args.target]
    if args.precision != "float32":
        given["--precision"] = [args.precision]
    if args.tolerance is not None:
        given["--tolerance"] = [str(args.tolerance)]
    if args.tuning_records:
        given["--tuning-records"] = [args.tuning_records]
    if args.input_shapes:
        given["--input-shapes"] = [_spelt_by_name(args.input_shapes)]
    if args.input_values:
        given["--input-values"] = [_spelt_by_name(args.input_values)]
    if not args.winograd:
        given["--no-winograd"] = []
    return given


def model_flags(
    parser: argparse.ArgumentParser, what: str, records: bool = True, tolerance: bool = True
) -> None:
    parser.add_argument("model", metavar="MODEL", help=what)
    target_flags(parser)
    option_flags(parser, records, tolerance)


# Where it runs.


def target_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        type=str.lower,
        default="cpu",
        help='cpu (the default), cuda, metal, rocm, opencl, webgpu, or say "llvm -mcpu=znver3"',
    )
    threads_flag(parser)


def threads_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=count, metavar="N", help="threads to use (default: all available)")


def scheduler_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help=f"{purpose}, as in tcp://127.0.0.1:8786")
    certificates_flag(parser)


def certificates_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--certificates", metavar="FOLDER", help="for mutual TLS: what `tilewright certificates` wrote"
    )


def is_remote(args: argparse.Namespace) -> bool:
    if args.scheduler is None and args.certificates is not None:
        raise InputError("certificates are for a scheduler: give its address too, with --scheduler.")
    return args.scheduler is not None


def device_of(args: argparse.Namespace) -> Device:
    """The device that `--target` names: on this machine, or on the workers of `--scheduler`."""
    from tilewright.target import parse_target

    if not is_remote(args):
        return parse_target(args.target, args.threads)
    from tilewright.cluster.remote_runner import connect

    with closing(connect(args.scheduler, args.target, args.threads, args.certificates)) as runner:
        return runner.device


# What goes in and what comes out.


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


def output_flag(parser: argparse.ArgumentParser, what: str, suffix: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help=f"{what} (default: MODEL{suffix}, here)")


def time_flag(parser: argparse.ArgumentParser, purpose: str, default: float | None = None) -> None:
    parser.add_argument("--time", type=seconds, default=default, metavar="SECONDS", help=purpose)


def json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


# The values of flags.


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


@dataclass(frozen=True)
class ByName:
    """The syntax of shapes or values by their inputs' names, as people type them."""

    pattern: str  # of what follows a name
    convert: Callable[[str], object]
    example: str

    def read(self, text: str, earlier: Mapping[str, object]) -> dict[str, object]:
        """A name may hold any character, so each is the shortest that leaves a whole shape or value next."""
        entry = re.compile(rf"[\s,;]*+(.+?)\s*[:=]\s*+({self.pattern})(?:[\s,;]++|\Z)", re.DOTALL)
        found, position = dict(earlier), 0
        while position < len(text) or position == 0:  # an empty text is refused too
            try:
                match = entry.match(text, position)
                if not match or match[1] in found:
                    raise ValueError
                found[match[1]], position = self.convert(match[2]), match.end()
            except ValueError:
                message = f'cannot read {text[position:]!r}. Name each input once, as in "{self.example}"'
                raise InputError(message) from None
        return found


def _shape(text: str) -> tuple[int | None, ...]:
    return tuple(None if n in ("?", "-1") else int(n) for n in re.findall(_SIZE, text))


_SIZE = r"(?:[0-9]{1,18}|-1|\?)"
_SIZES = rf"{_SIZE}(?:(?:\s*+[,xX\u00d7]\s*+|\s++){_SIZE})*"
_INSIDE = rf"\s*+(?:{_SIZES}\s*+,?\s*+)?"
SHAPES = ByName(rf"\[{_INSIDE}\]|\({_INSIDE}\)|{_SIZES}", _shape, "a:[1,3,224,224] b:1x-1")
VALUES = ByName(r"\[[^\[\]]*\]|[^\s,;:=\[\]]+", json.loads, "axes:[0,2] k:5")


def _spelt_by_name(given: Mapping[str, object]) -> str:
    return " ".join(f"{name}:{json.dumps(value).replace('null', '?')}" for name, value in given.items())


class _AddByName(argparse.Action):
    """A flag that may be repeated. Its `const` is its syntax."""

    def __call__(self, parser: object, args: argparse.Namespace, values: Any, flag: object = None) -> None:
        try:
            found = self.const.read(values, getattr(args, self.dest) or {})
        except InputError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(args, self.dest, found)
