"""The files that commands are given: what kind each is, and where a result may go."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli.flags import given_options
from tilewright.errors import InputError
from tilewright.runtime.files import SourceFile, check_not_a_source, sources_at
from tilewright.runtime.twfile import is_tw_file

if TYPE_CHECKING:
    from tilewright.frontend import Frontend

_KINDS = {".onnx", ".pt2", ".jsonl", ".tw", ".npz", ".npy"}
_ADVICE = "Name another file with -o."


def is_compiled(args: argparse.Namespace) -> bool:
    """Whether the model is a `.tw` file, in which case flags for the compiler are refused."""
    if not is_tw_file(args.model):
        return False
    given = list(given_options(args))
    if args.command in ("run", "bench") and "--input-shapes" in given:  # it also sizes the made-up inputs
        given.remove("--input-shapes")
    if args.show:
        given.append("--show")
    if given:
        raise InputError(f"{args.model!r} is already compiled. Use {', '.join(given)} with the ONNX file.")
    return True


def opened_model(args: argparse.Namespace) -> "Frontend":
    """It is opened once, so that a whole command sees one version of it."""
    from tilewright.model_cache import open_cached  # so that a .tw never waits for ONNX

    opened: Frontend = args.opened or open_cached(args.model)
    args.opened = opened
    return opened


def result_path(args: argparse.Namespace, given: str | None, suffix: str, *inputs: str) -> str:
    """Where a command on a model writes: by default here, under the model's name. Never over an input."""
    keys = Path(args.certificates).glob("*.pem") if args.certificates else ()
    named = sources_at(args.model, args.tuning_records, *inputs, *keys)
    path = output_path(given or Path(args.model).stem + suffix, suffix, named)
    if os.path.exists(path) and not is_tw_file(args.model):
        check_not_a_source(path, opened_model(args).files, _ADVICE)
    return path


def output_path(path: str, suffix: str, sources: Iterable[SourceFile] = ()) -> str:
    """The path, unless it would replace a source or a file of another kind, or has no folder."""
    check_not_a_source(path, sources, _ADVICE)
    if Path(path).suffix.lower() in _KINDS - {suffix} and os.path.exists(path):
        raise InputError(f"{path!r} exists, and is not a {suffix} file. {_ADVICE}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"cannot write {path!r}: its folder does not exist. Make it, or name another.")
    return path
