import os

import pytest

import tilewright as tw
from tilewright.cluster import make_certificates
from tilewright.cluster.security import security_of

ROLES = ("client", "scheduler", "worker")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_their_owner_can_read_keys_and_the_authoritys_is_not_kept(tmp_path):
    mask = os.umask(0)
    try:
        make_certificates(folder := tmp_path / "new" / "keys")
    finally:
        os.umask(mask)
    found = {
        x.name: (x.stat().st_mode & 0o777, x.read_text().count("BEGIN PRIVATE")) for x in folder.iterdir()
    }
    assert found == {"ca.pem": (0o644, 0), **{f"{role}.pem": (0o600, 1) for role in ROLES}}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_keys_are_never_overwritten(tmp_path):
    make_certificates(tmp_path)
    (tmp_path / "ca.pem").unlink()
    before = contents(tmp_path)
    with pytest.raises(tw.InputError, match=r"already holds scheduler\.pem, worker\.pem, client\.pem"):
        make_certificates(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tw.InputError, match="cannot write certificates"):
        make_certificates(tmp_path / "file")


def test_a_role_needs_only_its_own_file_and_a_damaged_one_is_named(tmp_path):
    make_certificates(tmp_path)
    (tmp_path / "scheduler.pem").unlink()
    (tmp_path / "client.pem").write_text("damaged")
    assert security_of("worker", tmp_path).require_encryption
    for role in ("scheduler", "client"):
        with pytest.raises(tw.InputError, match=f"cannot load ca.pem and {role}.pem"):
            security_of(role, tmp_path)


def test_a_key_that_others_can_read_is_reported(tmp_path):
    make_certificates(tmp_path)
    (tmp_path / "worker.pem").chmod(0o644)
    with pytest.warns(UserWarning, match="other users can read the key"):
        security_of("worker", tmp_path)
