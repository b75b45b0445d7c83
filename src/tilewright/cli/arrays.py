"""A run's arrays: read from NumPy's files, made up at random, and written back. Nothing is unpickled."""

import argparse
import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.cli.files import opened_model
from tilewright.errors import InputError
from tilewright.runtime import TensorSpec, read_program, write_atomically
from tilewright.runtime.feeds import unknown_name
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START
from tilewright.runtime.memory import new_array
from tilewright.runtime.model import fed_inputs
from tilewright.runtime.program import STATE_ROOM
from tilewright.runtime.twfile import is_tw_file

_NPY = b"\x93NUMPY"
_UNNAMED = "arr_0"  # what numpy.savez calls the first array that it is given no name for
_ADVICE = "Write one with numpy.save(path, array) or numpy.savez(path, name=array, ...)."


def input_paths(args: argparse.Namespace) -> list[str]:
    return [_named(argument)[1] for argument in args.inputs]


def given_inputs(args: argparse.Namespace, files: Sequence[str] | None = None) -> dict[str, NDArray[Any]]:
    """From `--inputs`, or else from these `files`."""
    feeds: dict[str, NDArray[Any]] = {}
    for name, path in map(_named, files or args.inputs):
        found = _read(path)
        is_unnamed = isinstance(found, dict) and list(found) == [_UNNAMED]
        if is_unnamed and (name or _UNNAMED not in _input_names(args)):
            found = found[_UNNAMED]
        if isinstance(found, np.ndarray):
            found = {name or _input_for(path, args): found}
        elif name:
            raise InputError(f"{path!r} has names of its own. Leave out {name + '='!r}.")
        if twice := sorted(found.keys() & feeds):
            raise InputError(f"the input {twice[0]!r} is given twice, the second time in {path!r}.")
        feeds |= found
    return feeds


def add_random_inputs(
    inputs: Sequence[TensorSpec],
    feeds: dict[str, NDArray[Any]],
    shapes: Mapping[str, Sequence[int | None]],
    mode: str,
) -> list[TensorSpec]:
    """Add to `feeds` the inputs that it lacks, and return those. A symbolic dimension defaults to 1."""
    specs, rng = {spec.name: spec for spec in inputs}, np.random.default_rng(0)
    sequences = {spec.name for spec in inputs if spec.is_sequence}  # whose tensors lie along a first axis
    given = {**shapes, **{name: x.shape[1:] if name in sequences else x.shape for name, x in feeds.items()}}
    for name, shape in given.items():
        if name not in specs:
            raise unknown_name("input", name, specs)
        clashes = (isinstance(m, int) and n not in (m, None) for m, n in zip(specs[name].shape, shape))
        if len(shape) != len(specs[name].shape) or any(clashes):
            raise InputError(f"the shape {list(shape)} of {name!r} does not fit the model's {specs[name]}.")
    for name, array in feeds.items():  # a file keeps only the width of a type such as bfloat16
        if array.dtype == f"V{np.dtype(specs[name].dtype).itemsize}":
            feeds[name] = array.view(specs[name].dtype)
    sizes = {size: n for name in given for size, n in zip(specs[name].shape, given[name]) if n is not None}
    missing = [spec for spec in inputs if spec.name not in feeds]
    for spec in missing:
        shape = spec.shape_with(
            sizes.get(size, STATE_ROOM if spec.in_place else 1) for size in spec.symbolic_dims
        )
        feeds[spec.name] = _filled(
            new_array((1, *shape) if spec.is_sequence else shape, spec.dtype), mode, rng
        )
    return missing


def write_outputs(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    # NumPy cannot store bfloat16 or a low-bit type, and float32 holds each of them exactly.
    plain = {key: x if x.dtype.isbuiltin < 2 else x.astype(np.float32) for key, x in arrays.items()}
    file = io.BytesIO()
    if Path(path).suffix.lower() != ".npy":
        np.savez(file, allow_pickle=False, **plain)
    elif len(plain) == 1:
        np.save(file, next(iter(plain.values())), allow_pickle=False)
    else:
        raise InputError(f"the model has {len(plain)} outputs, and {path!r} holds one. Name an .npz file.")
    write_atomically(path, [file.getbuffer()])


def _named(argument: str) -> tuple[str, str]:
    """NAME=FILE or FILE. Either part may hold an equals sign, so the file is the longest that exists."""
    cuts = [(argument[:at], argument[at + 1 :]) for at, sign in enumerate(argument) if sign == "="]
    for name, path in [("", argument), *cuts]:
        if os.path.exists(path):
            return name, path
    return "", argument


def _input_names(args: argparse.Namespace) -> list[str]:
    if is_tw_file(args.model):
        names = [spec.name for spec in fed_inputs(read_program(args.model))]
    else:
        names = [port.name for port in opened_model(args).ports()[0]]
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


def _filled(array: NDArray[Any], mode: str, rng: np.random.Generator) -> NDArray[Any]:
    """Random integers are 0 or 1, which are valid as indices and as masks."""
    if mode != "random":
        array[...] = 1 if mode == "ones" else 0
    elif "float" in array.dtype.name:
        array[...] = rng.uniform(-1, 1, array.shape)
    else:
        array[...] = rng.integers(0, 2, array.shape)
    return array
