import errno
import os
import signal
import struct
import subprocess
import sys

import pytest

from tilewright.errors import InputError
from tilewright.runtime import write_atomically


@pytest.mark.parametrize("durable", [True, False])
def test_the_file_is_whole_and_has_normal_permissions(tmp_path, durable):
    (tmp_path / "normal").touch()
    write_atomically(tmp_path / "file", [b"ab", memoryview(b"cd")], durable)
    assert (tmp_path / "file").read_bytes() == b"abcd"
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "normal").stat().st_mode


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "full"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_only_the_old_file(tmp_path, failure, raised):
    def chunks():
        yield b"new"
        raise failure

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(raised):
        write_atomically(tmp_path / "file", chunks())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_bad_destination_is_explained(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "file"):
        with pytest.raises(InputError, match="cannot write"):
            write_atomically(path, [b""])


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", [b"linked"])
    assert (tmp_path / "file").read_bytes() == b"linked"

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", [b"piped"])
        assert reader.read() == b"piped"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755])
def test_a_replaced_file_keeps_its_permissions_even_as_a_draft(tmp_path, mode):
    def chunks():
        assert [x.stat().st_mode & 0o777 for x in tmp_path.iterdir()] == [mode] * 3
        yield b"new"

    (path := tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("file")
    path.chmod(mode)
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), path.stat().st_gid)
    os.chown(path, *owner)
    write_atomically(tmp_path / "link", chunks())
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)
    assert (path.stat().st_uid, path.stat().st_gid) == owner and (tmp_path / "link").is_symlink()


def test_a_group_that_cannot_be_kept_does_not_pass_its_rights_to_another(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    path.chmod(0o660)
    real = os.fstat

    def in_another_group(descriptor):
        fields = list(real(descriptor))
        fields[5] += 1
        return os.stat_result(fields)

    monkeypatch.setattr(os, "fstat", in_another_group)
    write_atomically(path, [b"new"])
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_replaced_file_keeps_its_access_list(tmp_path):
    """Without it, the rights of the one user that it names would pass to the whole group."""
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (path := tmp_path / "file").touch()
    os.setxattr(path, "system.posix_acl_access", listed)
    write_atomically(path, [b"new"])
    assert os.getxattr(path, "system.posix_acl_access") == listed


def test_a_circle_of_links_and_a_name_with_a_slash_are_refused(tmp_path):
    (tmp_path / "circle").symlink_to("circle")
    (tmp_path / "file").write_bytes(b"old")
    for path in (tmp_path / "circle", f"{tmp_path}/file/"):
        with pytest.raises(InputError, match="cannot write"):
            write_atomically(path, [b"new"])
    assert (tmp_path / "file").read_bytes() == b"old" and (tmp_path / "circle").is_symlink()


def test_a_killed_writers_draft_goes_at_the_next_write_but_a_live_one_stays(tmp_path):
    killed = (
        "import os, sys; from tilewright.runtime import write_atomically;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); write_atomically(sys.argv[1], [b'lost'])"
    )
    assert subprocess.run([sys.executable, "-c", killed, tmp_path / "a"]).returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 1

    def chunks():
        write_atomically(tmp_path / "c", [b"meanwhile"])
        yield b"slow"

    write_atomically(tmp_path / "b", chunks())
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"b": b"slow", "c": b"meanwhile"}
