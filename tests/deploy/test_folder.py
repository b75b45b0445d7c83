import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from exported import lookup

import tilewright as tw
from tilewright.deploy import job
from tilewright.deploy.folder import MANIFEST, write_folder
from tilewright.deploy.toolchain import Toolchain

FIRST = {"a.h": b"old", "lib.so": b"\0old", "gone.c": b"old"}
SECOND = {"a.h": b"new", "lib.so": [b"\0", b"new"], "swift/deep/a.swift": b"new"}


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_exporting_again_replaces_only_what_the_same_model_left(tmp_path):
    write_folder(tmp_path, "a", FIRST)
    write_folder(tmp_path, "b", {"b.h": b"other"})
    (tmp_path / "notes").write_bytes(b"mine")
    (tmp_path / "lib.so").write_bytes(b"\0signed")
    write_folder(tmp_path, "a", SECOND)
    files = {path: data for path, data in contents(tmp_path).items() if data and path != MANIFEST}
    assert files == {
        "a.h": b"new",
        "lib.so": b"\0new",
        "swift/deep/a.swift": b"new",
        "b.h": b"other",
        "notes": b"mine",
    }


def test_a_version_1_manifest_still_says_which_files_are_whose(tmp_path):
    for path, data in {**FIRST, "b.h": b"other"}.items():
        (tmp_path / path).write_bytes(data)
    shutil.copy(Path(__file__).parents[1] / "stored" / "manifest_version1.json", tmp_path / MANIFEST)
    write_folder(tmp_path, "a", SECOND)
    files = contents(tmp_path)
    assert (files["a.h"], files["b.h"], "gone.c" in files) == (b"new", b"other", False)


def test_a_folder_with_a_newer_manifest_is_left_alone(tmp_path):
    (tmp_path / MANIFEST).write_bytes(b'{"version": 2}')
    with pytest.raises(tw.InputError, match="a newer Tilewright"):
        write_folder(tmp_path, "a", FIRST)
    assert contents(tmp_path) == {MANIFEST: b'{"version": 2}'}


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_file_that_the_user_wrote_or_edited_is_never_replaced(tmp_path, exported_before):
    if exported_before:
        write_folder(tmp_path, "a", FIRST)
    (tmp_path / "a.h").write_bytes(b"mine")
    before = contents(tmp_path)
    with pytest.raises(tw.InputError, match=r"would overwrite a\.h, which"):
        write_folder(tmp_path, "a", SECOND)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("call", ["rename", "fsync"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("folder", [".", "new/deeper"])
def test_a_failure_at_any_step_leaves_all_as_it_was(tmp_path, monkeypatch, call, failure, folder):
    write_folder(tmp_path, "a", FIRST)
    before, real = contents(tmp_path), getattr(os, call)
    for step in itertools.count():
        calls = itertools.count()

        def failing(*arguments, step=step, calls=calls):
            if next(calls) == step:
                raise failure
            real(*arguments)

        monkeypatch.setattr(os, call, failing)
        try:
            write_folder(tmp_path / folder, "a", SECOND)
            break
        except (tw.InputError, KeyboardInterrupt):
            assert contents(tmp_path) == before
    assert step and (tmp_path / folder / "a.h").read_bytes() == b"new"


def test_a_failed_compile_or_link_leaves_no_folder(tmp_path, monkeypatch):
    with pytest.raises(tw.ModelError):
        tw.export(b"not a model", tmp_path / "dist")
    broken = ("cc", "-Wl,--no-such-flag")
    monkeypatch.setattr(job, "find_toolchain", lambda platform: Toolchain(platform, broken, ("ar",)))
    with pytest.raises(tw.Error, match="no-such-flag"):
        tw.export(lookup(), tmp_path / "dist")
    assert contents(tmp_path) == {}


def test_an_output_that_cannot_be_a_folder_is_refused_first(tmp_path):
    (tmp_path / "file").write_text("mine")
    for output in (tmp_path / "file", tmp_path / "file" / "dist", "", None):
        with pytest.raises(tw.InputError, match="folder"):
            tw.export("missing.onnx", output)
