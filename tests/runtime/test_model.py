import dataclasses
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.programs import SIZE, check, identity, triple_it

from tilewright.errors import InputError
from tilewright.runtime import Model, available_threads, load

X = np.arange(SIZE, dtype=np.float32)


@pytest.fixture(scope="module")
def model():
    return Model(triple_it().engine())


def test_outputs_are_fresh_aligned_and_writable(model):
    first, second = (model.run({"pixels": X + i})["y"] for i in range(2))
    assert np.array_equal(first, 3 * X)
    assert not np.shares_memory(first, second)
    assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0
    assert first.flags.writeable


def test_threads_run_one_model_at_once(model):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda seed: check(model, seed), range(2000)))


@pytest.mark.parametrize(
    "value",
    [
        np.repeat(X, 2)[::2],
        X[::-1].copy()[::-1],
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1),
        np.frombuffer(X.tobytes(), np.float32),
        X.astype(X.dtype.newbyteorder()),
        X.tolist(),
        list(range(SIZE)),
    ],
    ids=["strided", "reversed", "unaligned", "read-only", "byte-swapped", "floats", "ints"],
)
def test_awkward_inputs_just_work(model, value):
    assert np.array_equal(model.run(types.MappingProxyType({"pixels": value}))["y"], 3 * X)


@pytest.mark.parametrize(
    ("shape", "dtype", "value"),
    [
        ((), "float32", 1.5),
        ((), "int64", np.int64(4)),
        ((0,), "int32", []),
        ((2,), "uint8", [0, 255]),
        ((2,), "bool", [True, False]),
        ((2, 3), "int16", np.arange(6, dtype=np.int16).reshape(3, 2).T),
    ],
)
def test_shapes_and_types_pass_through(shape, dtype, value):
    y = Model(identity(shape, dtype).engine()).run({"x": value})["y"]
    assert (y.shape, y.dtype.name) == (shape, dtype)
    assert np.array_equal(y, value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", [1.5]),
        ("uint8", [256]),
        ("uint8", [-1]),
        ("bool", [2]),
        ("float32", [1e300]),
        ("int64", [2**70]),
    ],
)
def test_a_list_that_would_lose_its_values_is_refused(dtype, value):
    with pytest.raises(InputError, match=dtype):
        Model(identity((1,), dtype).engine()).run({"x": value})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (X, r"dict of arrays.*pixels: float32\[1031\]"),
        ({}, "missing input 'pixels'"),
        ({"pixel": X}, "unknown input 'pixel' .did you mean 'pixels'"),
        ({"pixels": X, 0: X}, "unknown input 0"),
        ({"pixels": X[None]}, r"shape \[1, 1031\].*\[1031\]"),
        ({"pixels": X.astype(np.float64)}, "type float64.*takes float32"),
        ({"pixels": [[1], [1, 2]]}, "not an array"),
        ({"pixels": ["a"] * SIZE}, "takes float32"),
        ({"pixels": None}, "'pixels'"),
        ({"pixels": X - 1}, "the first pixel is -1"),
    ],
)
def test_bad_input_is_explained_and_the_model_stays_usable(model, feeds, message):
    with pytest.raises(InputError, match=message):
        model.run(feeds)
    check(model)


def test_the_default_thread_count_fits_the_machine():
    assert Model(dataclasses.replace(triple_it(), threads=1).engine()).threads == 1
    assert Model(dataclasses.replace(triple_it(), threads=10_000).engine()).threads == available_threads()
    check(Model(triple_it().engine(10_000)))


def test_a_saved_model_loads_and_outlives_its_file(model, tmp_path):
    model.save(tmp_path / "m.tw")
    loaded = load(tmp_path / "m.tw", threads=1)
    (tmp_path / "m.tw").write_bytes(b"")
    assert (loaded.inputs, loaded.outputs, loaded.threads) == (model.inputs, model.outputs, 1)
    check(loaded)
