"""The C interface of a library for this machine."""

import ctypes
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from exported import (
    DECODER_FEEDS,
    PROGRAMS,
    SANITIZED,
    STRICT,
    Failure,
    Loaded,
    Tensor,
    assert_same,
    execute,
    export_with,
    lookup,
    run_example,
    run_like_a_test_runner,
    run_on_files,
)
from onnx.helper import np_dtype_to_tensor_dtype
from onnx_builder import Builder, randn
from small_models import classifier, decoder

import tilewright as tw
from tilewright.deploy.source import weights_file

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(scope="module")
def compiled():
    return tw.compile(decoder(), threads=2)


@pytest.fixture(scope="module")
def sanitized(compiled, tmp_path_factory):
    return export_with(compiled, tmp_path_factory.mktemp("sanitized"), sanitize=True)


def test_a_test_runner_can_load_use_and_unload_it_cleanly(compiled, sanitized):
    run_like_a_test_runner(sanitized, DECODER_FEEDS, compiled.run(DECODER_FEEDS).values(), sanitize=True)


def test_a_test_runner_leaves_no_worker_behind(tmp_path):
    model, feeds = classifier(batch=8)
    compiled = tw.compile(model, threads=2)
    run_like_a_test_runner(export_with(compiled, tmp_path), feeds, compiled.run(feeds).values())


def test_bad_input_gives_a_status_and_leaks_nothing(sanitized, tmp_path):
    (other := tmp_path / "other").write_bytes(b"".join(weights_file([np.ones(704, np.uint8)]).chunks))
    wrapped, source = "-Wl,--wrap=malloc,--wrap=calloc", PROGRAMS / "bad_input.c"
    execute(*SANITIZED, *STRICT, "-I.", source, "libmodel.a", wrapped, "-o", "bad_input", cwd=sanitized)
    printed = execute("./bad_input", "model.weights", other, cwd=sanitized)
    for message in (
        "there is no input 2: the model has 2, counted from 0.",
        "the data of input 'ids' is a null pointer.",
        "input 'ids' has the type {code 0, bits 32, lanes 1}, but must be int64",
        "input 'cache' has the shape [1, 2, 7], but must be [batch, past, 8].",
        "the size 'batch' is 1 in the input 'ids' but 2 in 'cache'.",
        "has the shape [1, 4, 8], but in this run it must be [1, 5, 8].",
        "In this run batch is 1, length is 3, past is 2.",
        "holds the weights of another model",
        "'model.h' does not hold Tilewright weights.",
        "'options.weights' is truncated",
        "its checksum is wrong",
        "€€€...\n",
    ):
        assert message in printed


def test_the_example_finds_dynamic_sizes_from_its_files_and_arguments(compiled, sanitized):
    single = {"ids": DECODER_FEEDS["ids"][:1], "cache": randn(1, 0, 8)}
    for feeds, sizes in ((single, ()), (DECODER_FEEDS, ("batch=2",))):
        expected = list(compiled.run(feeds).values())
        assert_same(run_example(sanitized, feeds, expected, sizes=sizes, sanitize=True), expected)
    assert "input cache: float32[batch, past, 8]" in execute(sanitized / "a.out", status=2)
    files = [sanitized / name for name in ("in0.bin", "in1.bin", "out0.bin", "out1.bin")]
    assert "does not fit" in execute(
        sanitized / "a.out", "batch=3", *files, status=1, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )


def test_a_program_built_for_the_first_header_still_works(tmp_path):
    folder, feeds = export_with(lookup(), tmp_path), {"ids": np.int64([2, 0])}
    shutil.copy(STORED / "interface_version1.h", folder / "model.h")
    expected = [np.float32([[4, 5], [0, 1]])]
    assert_same(run_example(folder, feeds, expected), expected)


def test_the_format_of_the_weights_is_unchanged_and_stores_equal_arrays_once():
    first, second = np.arange(70, dtype=np.uint8), np.ones(3, np.uint8)
    written = b"".join(weights_file([first, second, first]).chunks)
    assert written == (STORED / "version1.weights").read_bytes()
    assert written[64:] == first.tobytes().ljust(128, b"\0") + second.tobytes().ljust(64, b"\0")


def test_tensors_may_be_strided_unaligned_or_overlapping(tmp_path):
    b = Builder()
    x = b.input(values := randn(6, 6))
    model = b.model(b.node("Transpose", x), b.node("Neg", x))
    unaligned = np.ndarray((6, 6), np.float32, np.zeros(145, np.uint8), 1)
    unaligned[...] = values
    with Loaded(export_with(model, tmp_path)) as loaded:
        for given in (values.T, values[::-1, ::-1], np.broadcast_to(values[0], (6, 6)), unaligned):
            wide = np.zeros((12, 7), np.float32)
            loaded.run_into([given], [wide[::2, :6], wide[1::2, 1:].T])
            assert_same([wide[::2, :6], wide[1::2, 1:].T], [given.T, -given])
            assert not wide[::2, 6].any()
        shared, other = values.copy(), np.empty_like(values)
        loaded.run_into([shared], [shared, other])
        assert_same([shared, other], [values.T, -values])


def test_sizes_that_depend_on_data_and_outputs_that_repeat_or_pass_through(tmp_path):
    b = Builder()
    x, scale = b.input(np.float32([0, 1, 0]), dims=["n"]), b.input(np.float32(2))
    found = b.node("NonZero", x)
    model = b.model(found, x, found, b.node("Neg", scale), b.node("Shape", found))
    with Loaded(export_with(model, tmp_path)) as loaded:
        for values in ([0, 5, 0, 7], [], [0, 0], range(3000)):
            feeds = {"x0": np.float32(values), "x1": np.float32(2)}
            where = np.int64(np.nonzero(feeds["x0"]))
            assert_same(loaded.run(feeds), [where, feeds["x0"], where, np.float32(-2), np.int64(where.shape)])


def test_each_instance_draws_the_random_numbers_that_python_does(tmp_path):
    b = Builder()
    compiled = tw.compile(b.model(b.node("RandomUniform", shape=[5], seed=3.0)))
    expected = [list(compiled.run({}).values()) for _ in range(3)]
    assert not np.array_equal(*expected[:2])
    for _ in range(2):
        with Loaded(export_with(compiled, tmp_path)) as loaded:
            assert loaded.inputs == []
            for run in expected:
                assert_same(loaded.run({}), run)


def test_names_stay_text_and_types_are_those_of_dlpack(tmp_path):
    b, name = Builder(), 'a "b"\\ */ %s%n ??/ é\n@name@ tw_x'
    x = b.input(np.int64([1]), name, [name])
    types = [np.dtype(t) for t in "?bBhHiIlLefd"]
    casts = [
        b.node("Cast", x, to=np_dtype_to_tensor_dtype(t)) for t in (*types, np.dtype(ml_dtypes.bfloat16))
    ]
    model = b.model(*casts, b.node("Gather", randn(2), x, name=name))
    with Loaded(export_with(model, tmp_path)) as loaded:
        assert loaded.inputs[0].name.decode() == loaded.inputs[0].size_names[0].decode() == name
        assert_same(loaded.run({name: np.int64([1, 0])})[:12], [np.array([1, 0], t) for t in types])
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        for port, dtype in zip(loaded.outputs, types):
            capsule = np.zeros(1, dtype).__dlpack__()
            assert list(port.dtype) == list(Tensor.from_address(pointer_in(capsule, b"dltensor")).dtype)
        assert list(loaded.outputs[12].dtype) == [4, 16, 1, 0]
        with pytest.raises(Failure, match="%s%n") as refusal:
            loaded.run({name: np.int64([2])})
        with pytest.raises(tw.InputError) as in_python:
            tw.compile(model).run({name: np.int64([2])})
        assert (refusal.value.status, str(refusal.value)) == (5, str(in_python.value))


def test_a_host_that_traps_or_rounds_upwards_changes_nothing(tmp_path):
    b = Builder()
    model = b.model(b.node("Div", b.input(np.float32([1, 0, 7])), b.input(np.float32([0, 0, 10]))))
    folder, expected = export_with(model, tmp_path), [np.float32([np.inf, np.nan, 0.7])]
    execute("cc", "example.c", PROGRAMS / "odd_floats.c", "libmodel.a", "-lm", cwd=folder)
    assert_same(run_on_files([folder / "a.out"], folder, b.feeds, expected), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_instance_runs_after_a_fork_and_without_its_file(tmp_path):
    model, feeds = classifier(batch=8)
    with Loaded(export_with(model, tmp_path, threads=2)) as loaded:
        (tmp_path / "model.weights").unlink()
        (expected,) = loaded.run(feeds)
        if not (child := os.fork()):
            same = np.array_equal(loaded.run(feeds)[0], expected)
            loaded.close()
            os._exit(0 if same else 1)
        assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(Failure, match=r"cannot read the weights '.*/model\.weights': No such file"):
        Loaded(tmp_path)


def test_an_instance_runs_in_a_child_that_was_forked_in_the_middle_of_a_run(tmp_path):
    folder, program = export_with(lookup(), tmp_path), PROGRAMS / "fork_with_lock_held.c"
    execute("cc", "-I.", program, "libmodel.a", "-Wl,--wrap=pthread_mutex_lock", "-lm", cwd=folder)
    assert execute(folder / "a.out") == "4 4\n"
