"""Inputs and outputs in NumPy's files, which are never unpickled."""

import argparse
import io
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.cli.files import onnx_model
from tilewright.errors import InputError
from tilewright.runtime import read_program, write_atomically
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START
from tilewright.runtime.twfile import is_tw_file

_NPY = b"\x93NUMPY"
_UNNAMED = "arr_0"  # what numpy.savez calls the first array that it is given no name for
_ADVICE = "Write one with numpy.save(path, array) or numpy.savez(path, name=array, ...)."


def input_paths(args: argparse.Namespace) -> list[str]:
    return [_named(argument)[1] for argument in args.inputs]


def given_inputs(args: argparse.Namespace) -> dict[str, NDArray[Any]]:
    feeds: dict[str, NDArray[Any]] = {}
    for name, path in map(_named, args.inputs):
        found = _read(path)
        if (
            isinstance(found, dict)
            and [*found] == [_UNNAMED]
            and (name or _UNNAMED not in _input_names(args))
        ):
            found = found[_UNNAMED]
        if isinstance(found, np.ndarray):
            found = {name or _input_for(path, args): found}
        elif name:
            raise InputError(f"{path!r} has names of its own. Leave out {name + '='!r}.")
        for twice in found.keys() & feeds:
            raise InputError(f"the input {twice!r} is given twice, the second time in {path!r}.")
        feeds |= found
    return feeds


def write_outputs(path: str, arrays: Sequence[NDArray[Any]]) -> None:
    # NumPy cannot store bfloat16 or a tiny type, and float32 holds each of them exactly.
    plain, file = [x if x.dtype.isbuiltin < 2 else x.astype(np.float32) for x in arrays], io.BytesIO()
    if Path(path).suffix.lower() != ".npy":
        np.savez(file, allow_pickle=False, **{f"output_{number}": x for number, x in enumerate(plain)})
    elif len(plain) == 1:
        np.save(file, plain[0], allow_pickle=False)
    else:
        raise InputError(f"the model has {len(plain)} outputs, and {path!r} holds one. Name an .npz file.")
    write_atomically(path, [file.getbuffer()])


def _named(argument: str) -> tuple[str, str]:
    """NAME=FILE or FILE. Either part may hold an equals sign, so the file is the longest that exists."""
    cuts = [(argument[:at], argument[at + 1 :]) for at, sign in enumerate(argument) if sign == "="]
    return next((cut for cut in [("", argument), *cuts] if os.path.exists(cut[1])), ("", argument))


def _input_names(args: argparse.Namespace) -> list[str]:
    if is_tw_file(args.model):
        names = [spec.name for spec in read_program(args.model).inputs if spec.name]
    else:
        from tilewright.frontend.onnx import describe_model  # so that a .tw never waits for ONNX

        names = [port.name for port in describe_model(onnx_model(args).proto).inputs]
    return [name for name in names if name not in (args.input_values or ())]


def _input_for(path: str, args: argparse.Namespace) -> str:
    """The model's only input, or the one that the file is named after."""
    names = _input_names(args)
    if len(names) != 1 and Path(path).stem not in names:
        known = ", ".join(map(repr, names)) or "none"
        raise InputError(f"say which input {path!r} is, as in -i NAME=FILE. The model's are: {known}.")
    return names[0] if len(names) == 1 else Path(path).stem


def _read(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the inputs {path!r}: {error.strerror or error}.") from error
    if data.startswith(LFS_START):
        raise InputError(f"{path!r} is {LFS_EXPLANATION}")
    if not data.startswith((_NPY, b"PK")):
        raise InputError(f"{path!r} is not an .npz or .npy file. {_ADVICE}")
    try:
        if data.startswith(_NPY):
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except Exception as error:  # those of zip, its decompressors and NumPy's parser have no common base
        raise InputError(
            f"{path!r} is damaged, or holds more than plain arrays ({error}). {_ADVICE}"
        ) from error
