import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
from exported import lookup

import tilewright as tw
from tilewright.deploy import job, source
from tilewright.deploy.folder import MANIFEST, exported_files, write_folder
from tilewright.deploy.library import Toolchain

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


@pytest.mark.slow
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


def visible(folder):
    """What a program that opens the files reads."""
    found = {path: data for path, data in contents(folder).items() if data}
    return {path: data for path, data in found.items() if path == MANIFEST or not path.startswith(".")}


def after_each_step(folder, copies):
    """Exports, and gives a copy of the folder as a kill would leave it after each change to the disk."""
    made, copying = [], []

    def watched(real):
        def call(*arguments, **options):
            real(*arguments, **options)
            if not copying:
                copying.append(True)
                made.append(shutil.copytree(folder.parent, copies / str(len(made)), symlinks=True))
                copying.clear()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "symlink", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(os, "fsync", watched(os.fsync))
        write_folder(folder, "a", SECOND)
    return [top / folder.name for top in made]


@pytest.fixture
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize(("start", "links"), [(FIRST, True), ({}, True), (None, True), (FIRST, False)])
def test_a_kill_at_any_step_leaves_all_old_or_all_new_and_the_retry_works(
    tmp_path, monkeypatch, no_syncs, start, links
):
    def unsupported(*_):
        raise OSError(errno.EPERM, "as on FAT")

    for name in () if links else ("link", "symlink"):
        monkeypatch.setattr(os, name, unsupported)
    (folder := tmp_path / "top/dist").parent.mkdir()
    if start is not None:
        folder.mkdir()
        (folder / "notes").write_bytes(b"mine")
    if start:
        write_folder(folder, "a", start)
    old, states = visible(folder), after_each_step(folder, tmp_path)
    for killed in states:
        assert not links or visible(killed) in (old, visible(folder))
        write_folder(killed, "a", SECOND)
        assert contents(killed.parent) == contents(folder.parent)
        assert not any(x.is_symlink() for x in killed.rglob("*"))
    assert len(states) > 4


def test_after_a_kill_an_edit_is_still_spared_and_hidden_files_may_be_deleted(tmp_path, no_syncs):
    write_folder(whole := tmp_path / "top/dist", "a", FIRST)
    folder = next(x for x in after_each_step(whole, tmp_path) if (x / "lib.so").is_symlink())
    shutil.copytree(folder, cleaned := tmp_path / "cleaned", symlinks=True)
    shutil.rmtree(*cleaned.glob(".*.switch"))
    write_folder(cleaned, "a", SECOND)
    assert (cleaned / "a.h").read_bytes() == b"new"

    (folder / "a.h").write_bytes(b"mine")
    with pytest.raises(tw.InputError, match=r"would overwrite a\.h"):
        write_folder(folder, "a", SECOND)
    assert (folder / "a.h").read_bytes() == b"mine"


def test_replaced_files_keep_their_permissions(tmp_path):
    write_folder(tmp_path, "a", FIRST)
    modes = {"a.h": 0o600, "lib.so": 0o750, MANIFEST: 0o640}
    for path, mode in modes.items():
        (tmp_path / path).chmod(mode)
    write_folder(tmp_path, "a", SECOND)
    assert {path: (tmp_path / path).stat().st_mode & 0o777 for path in modes} == modes


@pytest.mark.parametrize("name", ["a.bin", "a.weights"])
def test_the_users_own_binary_file_in_place_of_ours_is_spared(tmp_path, name):
    files = {"a.bin": b"\0packed", "a.weights": [source.MAGIC, b"\0packed"]}
    write_folder(tmp_path, "a", files)
    write_folder(tmp_path, "a", files)
    (tmp_path / name).write_bytes(b"\0mine")
    with pytest.raises(tw.InputError, match=f"would overwrite {name}"):
        write_folder(tmp_path, "a", files)


def test_exports_into_one_folder_at_once_all_stay_in_its_manifest(tmp_path):
    folder, names = tmp_path / "new/dist", "abcdef"
    threads = [threading.Thread(target=write_folder, args=(folder, x, {f"{x}.h": b"text"})) for x in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [exported_files(folder, x) for x in names] == [[f"{x}.h"] for x in names]
    assert len(contents(tmp_path)) == len(names) + 3
