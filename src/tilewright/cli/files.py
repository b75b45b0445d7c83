"""The files that commands are given: what kind each is, and arrays in and out."""

import argparse
import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime import write_atomically
from tilewright.runtime.twfile import is_tw_file


def is_compiled(args: argparse.Namespace) -> bool:
    """Whether the model is a `.tw` file, in which case flags for the compiler are refused."""
    if not is_tw_file(args.model):
        return False
    flags = {
        "--target": args.target != "cpu",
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
    if Path(path).suffix.lower() in {".onnx", ".jsonl", ".tw", ".npz"} - {suffix} and os.path.exists(path):
        raise InputError(f"{path!r} exists, and is not a {suffix} file. Name another file with -o.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"cannot write {path!r}: its folder does not exist. Make it, or name another.")
    return path


def read_arrays(path: str) -> dict[str, NDArray[Any]]:
    advice = "Write one with numpy.savez(path, name=array, ...)."
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path!r} is not an .npz file. {advice}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read the inputs {path!r}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path!r} is damaged, or holds more than plain arrays ({error}). {advice}"
        ) from error


def write_arrays(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    archive = io.BytesIO()
    # NumPy cannot store bfloat16 or a tiny type, and float32 holds each of them exactly.
    plain = {name: x if x.dtype.isbuiltin < 2 else x.astype(np.float32) for name, x in arrays.items()}
    np.savez(archive, allow_pickle=False, **plain)
    write_atomically(path, [archive.getbuffer()])
