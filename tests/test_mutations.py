"""Our own readers, on seeded damage: each outcome is a right result or a `tw.Error`."""

import argparse
import copy
import io
import json
import random
import re
import struct
import warnings

import numpy as np
import pytest
import xxhash
from onnx_builder import randn
from small_models import decoder, embedding

import tilewright as tw
from tilewright.cli.arrays import given_inputs
from tilewright.cli.flags import SHAPES, VALUES
from tilewright.cli.inspect import _compiled
from tilewright.cli.tune import _summary, tasks_json
from tilewright.driver import compile_program
from tilewright.runtime import read_program, twfile, write_program
from tilewright.select.records import Record, read_records
from tilewright.target import Cpu, parse_target
from tilewright.tuning.record_files import append_records

PIECES = [
    *b' \t\r\n\0\xff-+=,:;[](){}"x?.019eE',
    b"-1",
    b"9" * 5000,
    b"[" * 5000,
    b"null",
    b"NaN",
    b"\xc3\xa9",
]
MISFITS = [None, -1, 1.5, True, "text", [], [[]], [None], {}, {"name": 1}, 2**70]


def mutants(data, count):
    rng = random.Random(data[:16])
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, piece = rng.randrange(len(mutant) + 1), rng.choice(PIECES)
            new = rng.choice([b"", bytes([piece]) if isinstance(piece, int) else piece, rng.randbytes(1)])
            mutant[at : at + rng.choice([0, 1, 1, 3])] = new
        yield bytes(mutant)


def accepted(read, data, count):
    """Each mutant that is not refused, with its result. Some must be refused."""
    found = []
    for mutant in mutants(data, count):
        try:
            found.append((mutant, read(mutant)))
        except tw.Error as error:
            assert str(error)
    assert len(found) < count
    return found


def test_a_damaged_model_is_refused(tmp_path):
    tw.compile(embedding()[0]).save(path := tmp_path / "model.tw")
    whole = path.read_bytes()
    results = accepted(lambda data: (path.write_bytes(data), read_program(path)), whole, 300)
    assert {mutant for mutant, _ in results} <= {whole}


def places(value):
    """Each (container, key) of some JSON. Of a long list, only the first items."""
    for key in value if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key]) if key not in ("script", "work") else ()


def with_header(data, text):
    """The file with another header, and checksums that are right for it."""
    (length,) = struct.unpack_from("<I", data, 12)
    preamble = struct.pack("<8sIIQ", twfile.MAGIC, twfile.VERSION, len(text), xxhash.xxh3_64_intdigest(text))
    return preamble + struct.pack("<Q", xxhash.xxh3_64_intdigest(preamble)) + text + data[32 + length :]


@pytest.mark.parametrize("target", ["cpu", "metal"])
def test_a_header_that_is_malformed_under_a_right_checksum_is_refused(tmp_path, target):
    """A well-formed header that lies about its code is a forgery, which is as good as other code."""
    write_program(compile_program(embedding()[0], parse_target(target)), path := tmp_path / "model.tw")
    whole = path.read_bytes()
    text = whole[32:][: struct.unpack_from("<I", whole, 12)[0]]
    header = json.loads(text)

    def described(text):
        path.write_bytes(with_header(whole, text))
        return list(_compiled(read_program(path)))

    expected, refused = described(text), 0
    assert accepted(described, text, 300)
    for container, key in list(places(header)):
        kept = copy.copy(container[key])
        for misfit in MISFITS:
            if type(misfit) is not type(kept) or type(kept) is int:
                container[key] = misfit
                try:
                    found = described(json.dumps(header).encode())
                except tw.Error:
                    refused += 1
                else:  # only an empty list, an optional field or a symbolic dimension can be spelt so
                    assert found == expected or misfit in ("text", {}), (key, misfit)
        container[key] = kept
    assert refused > 200


def test_damage_to_one_record_spares_the_others(tmp_path):
    path, best = tmp_path / "records.jsonl", Record("conv", "znver4", 2, {"rows": 6}, 1e-3, True, sizes=(3,))
    append_records(path, [best])
    line = path.read_bytes()
    for mutant in mutants(line.strip(), 500):
        path.write_bytes(line + mutant + b"\n" + line)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            first, *others, last = read_records(path)
        assert first == last == best and (others or warned)
        for record in others:
            fields = json.loads(mutant)
            assert [record.task, record.seconds, record.choices] == [
                fields[k] for k in ("task", "seconds", "choices")
            ]
        assert list(_summary(tasks_json([first, *others])))


@pytest.mark.parametrize(
    "text",
    [
        b"llvm -mcpu=znver3 -mattr=+avx2,-fma -num-cores=4 -mtriple=x86_64-linux-gnu",
        b'{"kind": "llvm", "mcpu": "neoverse-n1", "mattr": ["+dotprod"], "num-cores": 2}',
        b"cuda -arch=sm_80 -max_num_threads=512",
        b"rocm -mcpu=gfx906 -thread_warp_size=64",
    ],
)
def test_a_damaged_target_is_refused_or_says_what_is_in_it(text):
    original = parse_target(text.decode())
    assert parse_target(text.decode().upper()) == original
    for mutant, device in accepted(lambda data: parse_target(data.decode(errors="replace")), text, 400):
        if isinstance(device, Cpu):
            assert device.threads >= 1 and (
                device.name == original.name or original.name.encode() not in mutant
            )
        else:
            assert device.max_threads >= 1 and device.warp >= 1


def test_damaged_shapes_are_refused_or_hold_the_numbers_that_were_typed():
    text = b"ids:[2, 3] cache:2x-1x8,mask:0:2,3"
    for mutant, shapes in accepted(lambda data: SHAPES.read(data.decode(errors="replace"), {}), text, 2000):
        spelt = " ".join(f"{name}:{[1 if n is None else n for n in dims]}" for name, dims in shapes.items())
        typed = mutant.decode(errors="replace").replace("?", " 1 ")
        numbers = [
            [n.lstrip("0") for n in re.findall("[0-9]+", x)] for x in (spelt.replace("?", " 1 "), typed)
        ]
        assert numbers[0] == numbers[1]
    for _, values in accepted(
        lambda data: VALUES.read(data.decode(errors="replace"), {}), b"a:[0,2] k:5", 500
    ):
        assert values


@pytest.mark.parametrize("shape", [*MISFITS, b"12", [2, -2], [2, 2**70], [2**40, 2**40], [2, 1.0]])
def test_a_shape_that_is_not_one_is_refused(shape):
    with pytest.raises(tw.Error, match="'ids'"):
        tw.compile(decoder(), input_shapes={"ids": shape})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_inputs_are_refused_or_unchanged(tmp_path, save):
    save(file := io.BytesIO(), x=randn(2, 3))
    args = argparse.Namespace(inputs=[str(path := tmp_path / "in.npz")])
    for _, (_, feeds) in accepted(lambda x: (path.write_bytes(x), given_inputs(args)), file.getvalue(), 500):
        assert all(np.array_equal(array, randn(2, 3)) for array in feeds.values())
