import dataclasses

import numpy as np
import pytest

from tilewright.errors import InputError, ModelError
from tilewright.runtime import Program, TensorSpec, allocate, read_program, twfile, write_program


def foreign_program(constant_bytes=50):
    constants = allocate(constant_bytes)
    constants[:] = np.random.default_rng(0).integers(0, 256, constant_bytes)
    x, y = TensorSpec("größe", (1, np.int64(3)), "int64"), TensorSpec("y", (), "float32")
    return Program(
        "riscv64-linux", ("v",), (b"one", b"", b"two"), (x,), (y, y), constants, 128, 64, ("no",), 4
    )


@pytest.fixture
def path(tmp_path):
    write_program(foreign_program(), tmp_path / "m.tw")
    return tmp_path / "m.tw"


@pytest.mark.parametrize("constant_bytes", [0, 50, (1 << 20) + 3])
def test_every_field_comes_back_on_any_host(tmp_path, constant_bytes):
    program = foreign_program(constant_bytes)
    write_program(program, tmp_path / "m.tw")
    read = read_program(tmp_path / "m.tw")
    assert read.constants.tobytes() == program.constants.tobytes()
    assert read.constants.ctypes.data % 4096 == 0
    for field in dataclasses.fields(Program):
        assert field.name == "constants" or getattr(read, field.name) == getattr(program, field.name)


def test_a_change_to_any_byte_is_noticed(path):
    data = path.read_bytes()
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ (1 << index % 8)]) + data[index + 1 :])
        with pytest.raises(ModelError, match="damaged" if index >= 8 else "not a Tilewright model"):
            read_program(path)


def test_a_cut_at_any_byte_is_noticed(path):
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="is truncated" if length else "is empty"):
            read_program(path)


def test_trailing_bytes_are_noticed(path):
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ModelError, match="damaged"):
        read_program(path)


@pytest.mark.parametrize(
    "change",
    [
        {"arena_bytes": -1},
        {"threads": True},
        {"features": "v"},
        {"inputs": (TensorSpec("x", (1.5,), "int64"),)},
        {"failures": (("no",),)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_field_of_the_wrong_type_is_named(path, change):
    write_program(dataclasses.replace(foreign_program(), **change), path)
    with pytest.raises(ModelError, match=f"its {next(iter(change))} cannot be"):
        read_program(path)


def test_a_newer_file_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(twfile, "VERSION", 99)
        write_program(foreign_program(), path)
    with pytest.raises(ModelError, match=r"version 99.*Upgrade"):
        read_program(path)


def test_what_is_not_a_file_is_explained(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        read_program(tmp_path / "absent.tw")
    with pytest.raises(ModelError, match="directory"):
        read_program(tmp_path)
    with pytest.raises(InputError, match="path"):
        read_program(None)
