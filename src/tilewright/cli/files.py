"""The files that commands are given: what kind each is, and where a result may go."""

import argparse
import os
from pathlib import Path

from tilewright.errors import InputError
from tilewright.runtime.twfile import is_tw_file


def is_compiled(args: argparse.Namespace) -> bool:
    """Whether the model is a `.tw` file, in which case flags for the compiler are refused."""
    if not is_tw_file(args.model):
        return False
    flags = {
        "--target": args.target.strip().lower() != "cpu",
        "--precision": args.precision != "float32",
        "--tuning-records": args.tuning_records,
        "--input-shapes": args.input_shapes and args.command != "run",
        "--input-values": args.input_values,
        "--no-winograd": not args.winograd,
        "--show": getattr(args, "show", None),
    }
    if given := [flag for flag, value in flags.items() if value]:
        raise InputError(f"{args.model!r} is already compiled. Use {', '.join(given)} with the ONNX file.")
    return True


def output_path(given: str | None, suffix: str, *sources: str | None) -> str:
    """Where a result goes: by default here, named after the first source. Never over a source, or
    over a file of another of our kinds.
    """
    path = given or Path(sources[0] or "").stem + suffix
    for source in filter(None, sources):
        if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise InputError(f"writing {path!r} would destroy an input. Name another file with -o.")
    if Path(path).suffix.lower() in {".onnx", ".jsonl", ".tw", ".npz", ".npy"} - {suffix} and os.path.exists(
        path
    ):
        raise InputError(f"{path!r} exists, and is not a {suffix} file. Name another file with -o.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"cannot write {path!r}: its folder does not exist. Make it, or name another.")
    return path
