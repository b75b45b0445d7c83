"""The verbs and their flags."""

import argparse
import json
import math
import re
from collections.abc import Callable
from typing import Any

from tilewright import __version__

FORMS = ("graph", "kernels", "schedules", "loops", "source", "ptx", "llvm", "asm")
_ENTRY = re.compile(r"[\s,]*(.+?):\s*(\[[^\[\]]*\]|[^\s,:\[\]]+(?![^\s,]))[\s,]*")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewright",
        description="Compile ONNX models into native code that is tuned for your CPU or GPU.",
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    verbs = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def verb(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return verbs.add_parser(
            name, help=summary, description=summary, epilog=f"example: tilewright {example}"
        )

    tune = verb("tune", "measure schedules for a model", "tune model.onnx -o model.jsonl --time 120")
    _model_flags(tune, "an ONNX file", records=False)
    tune.add_argument(
        "-o", "--output", metavar="FILE", help="records to append to (default: MODEL.jsonl, here)"
    )
    tune.add_argument("--time", type=_seconds, metavar="SECONDS", help="stop after this long (default: 60)")
    tune.add_argument("--trials", type=_count, metavar="N", help="stop after this many measurements")

    build = verb(
        "compile", "compile a model to a .tw file", "compile model.onnx --tuning-records model.jsonl"
    )
    _model_flags(build, "an ONNX file")
    build.add_argument("-o", "--output", metavar="FILE", help="the file to write (default: MODEL.tw, here)")

    run = verb("run", "run a model", "run model.tw -i in.npz -o out.npz --print-time")
    _model_flags(run, "an ONNX or .tw file")
    run.add_argument("-i", "--inputs", metavar="FILE", help="an .npz file with the inputs by name")
    run.add_argument("-o", "--outputs", metavar="FILE", help="an .npz file to write, with keys output_0, ...")
    run.add_argument(
        "--fill-mode",
        choices=("zeros", "ones", "random"),
        default="random",
        help="how to make the inputs that are not given (default: random)",
    )
    run.add_argument("--device", type=_device, help="which GPU to run on, as in 1, cuda or cuda:1")
    run.add_argument("--print-time", action="store_true", help="print how long a run takes")
    run.add_argument("--print-top", type=_count, metavar="N", help="print the first output's largest values")
    run.add_argument("--repeat", type=_count, metavar="N", help="the runs to time (default: 10)")

    inspect = verb("inspect", "show what is in a model", "inspect model.onnx --show loops")
    _model_flags(inspect, "an ONNX or .tw file")
    inspect.add_argument("--show", choices=FORMS, help="print one of the compiler's forms of an ONNX model")

    demo = verb("demo", "tune and run a built-in ResNet-18", "demo --time 30")
    demo.add_argument("--time", type=_seconds, default=20.0, metavar="SECONDS", help="to tune (default: 20)")
    _target_flags(demo)

    verb("devices", "list what this machine can run on, and what to install for the rest", "devices")
    return parser


def _model_flags(parser: argparse.ArgumentParser, what: str, records: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help=what)
    _target_flags(parser)
    parser.add_argument(
        "--precision",
        choices=("float32", "float16"),
        default="float32",
        help="float16 stores a float32 model in half precision on a GPU, and still sums in float32",
    )
    for flag, (example, _) in _BY_NAME.items():
        kind = flag.removeprefix("--input-").upper()
        parser.add_argument(flag, nargs=1, action=_AddByName, metavar=kind, help=f'as in "{example}"')
    parser.add_argument(
        "--no-winograd", dest="winograd", action="store_false", help="keep convolutions direct"
    )
    if records:
        parser.add_argument("--tuning-records", metavar="FILE", help="records that `tune` wrote")


def _target_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="cpu",
        help='cpu (the default), cuda, metal, rocm, opencl, or say "llvm -mcpu=znver3"',
    )
    parser.add_argument("--threads", type=_count, metavar="N", help="threads to use (default: all available)")


class _AddByName(argparse.Action):
    """The flag may be repeated."""

    def __call__(
        self, parser: object, args: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        (text,), found, position = values, dict(getattr(args, self.dest) or {}), 0
        example, read = _BY_NAME[self.option_strings[0]]
        while position < len(text) or not position:
            try:
                if not (match := _ENTRY.match(text, position)) or match[1] in found:
                    raise ValueError
                found[match[1]], position = read(match[2]), match.end()
            except ValueError:
                message = f'cannot read {text[position:]!r}. Name each input once, as in "{example}"'
                raise argparse.ArgumentError(self, message) from None
        setattr(args, self.dest, found)


def _shape(text: str) -> tuple[int | None, ...]:
    sizes = text[1:-1].replace(",", " ").split()
    if text[0] != "[" or not all(n == "?" or (n.isascii() and n.isdigit()) for n in sizes):
        raise ValueError
    return tuple(None if n == "?" else int(n) for n in sizes)


_BY_NAME: dict[str, tuple[str, Callable[[str], object]]] = {
    "--input-shapes": ("a:[1,3,224,224] b:[1,?]", _shape),
    "--input-values": ("axes:[0,2] k:5", json.loads),
}


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _device(text: str) -> tuple[str | None, int | None]:
    """A kind, an ordinal or both. `cl` is tvmc's name for OpenCL."""
    match = re.fullmatch(r"(?:(cpu|cuda|rocm|metal|opencl|cl)(?::|$))?([0-9]+)?", text)
    if not (match and text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as 1, cuda or cuda:1")
    return "opencl" if match[1] == "cl" else match[1], int(match[2]) if match[2] else None


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
