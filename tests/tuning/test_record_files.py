"""Files of records survive their writers and each other."""

import fcntl
import itertools
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from small_models import assert_right, convolution

import tilewright as tw
from tilewright.cli import main
from tilewright.limits import RECORD_BYTES
from tilewright.select.records import FIELDS, Record, best_of, read_records
from tilewright.tuning.record_files import append_records, merge_files, prune_file

pytestmark = pytest.mark.filterwarnings("error")

ONE = Record("matmul()", "x86_64/haswell/avx2", 2, {"algorithm": "direct", "rows": 6}, 2e-3, checked=True)
NEWER = b'{"version": 7, "shape of things": ["to", "come"]}'
WRITER = """
import itertools, os, sys
from tilewright.select.records import Record
from tilewright.tuning.record_files import append_records
for n in itertools.count():
    append_records(sys.argv[1], [Record(f"{sys.argv[2]} {n}", "cpu", 1, {"pad": "x" * 5000}, 1.0, True)])
    os.write(1, b"%d\\n" % n)
    if n + 1 == int(sys.argv[3]):
        break
"""


def line(**changes):
    fields = {name: x for name, x in vars(ONE).items() if name in FIELDS[1]}
    return json.dumps({"version": 1, **fields, **changes}).encode()


def verdict(against, **choices):
    return against.overruled_by(replace(ONE, choices=ONE.choices | choices, seconds=None))


NOT_UNDERSTOOD = {
    "torn": b"  " + line()[:40] + b" \r\n",
    "a comment": b"# tuned on the caf\xe9's laptop\r",
    "two on a line": line() + line(threads=1) + b"\n",
    "indented": json.dumps(json.loads(line(features={"a": 1})), indent=0).encode() + b"\n",
    "added in UTF-16": (line() + b"\r\n").decode().encode("utf-16-be") * 2,
    "too long": line(task="x" * 3 * RECORD_BYTES) + b"\n",
    "newer": NEWER + b"\n",
    "newer, with sorted keys": b'{"a": 1, "version": 7}\n',
    "newer and long": NEWER[:-1] + b" " * 3 * RECORD_BYTES + b"}\n",
    "a loser with an unknown field": line(seconds=9.5, note="keep me") + b"\n",
    "a loser of an unknown kind": line(seconds=9.5, kind="simulated") + b"\n",
}
SAVED_AS = {
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "no final newline": lambda text: text.rstrip(),
    "whole numbers with a point": lambda text: re.sub(rb"([ \[]\d+)([,}\]])", rb"\1.0\2", text),
    "sorted keys": lambda text: b"".join(
        json.dumps(json.loads(x), sort_keys=True, separators=",:").encode() + b"\n" for x in text.splitlines()
    ),
}


def writer(path, name, count):
    return subprocess.Popen([sys.executable, "-c", WRITER, path, name, str(count)], stdout=subprocess.PIPE)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "records.jsonl"


def test_every_field_is_read_as_it_was_written(path):
    full = replace(ONE, task="naïve\n\u2028", sizes=(3, 4), kind="rematch", time=1.5e9, features={"a": -0.5})
    failed = replace(ONE, seconds=None, checked=False, failure="crash: 11")
    append_records(path, records := [ONE, full, failed, verdict(ONE, rows=4)])
    assert read_records(path) == records
    assert [json.loads(text)["version"] for text in path.read_text().splitlines()] == [1, 1, 1, 2]


def test_verdicts_rank_in_any_order_of_lines_and_only_a_quicker_trial_displaces_them():
    first = verdict(ONE, rows=4)
    second, quicker = verdict(first, rows=2), replace(ONE, seconds=1.999e-3)
    for records in itertools.permutations([ONE, first, second]):
        assert best_of(records) is second and best_of([*records, quicker]) is quicker


def test_a_verdict_is_shown_with_the_time_of_its_own_trial_and_keeps_it_when_pruned(path, capsys):
    trial = replace(ONE, choices=(won := verdict(ONE, rows=4)).choices, seconds=3e-3, checked=False)
    append_records(path, [ONE, trial, won])
    prune_file(path)
    assert read_records(path) == [trial, won]
    assert main(["records", "show", "records.jsonl"]) == 0
    assert re.search(r"3000.000 .*\n.*rows=4\n +chosen in the whole model", capsys.readouterr().out)


def test_marks_of_other_editors_and_tools_are_accepted(path):
    bom, whole = b"\xef\xbb\xbf", line(seconds=1, colour="blue")
    path.write_bytes(bom + line() + b"\r\n\r\n  \n" + bom + line() + b"\n" + whole)
    assert read_records(path) == [ONE, ONE, replace(ONE, seconds=1)]


@pytest.mark.parametrize(
    "bad",
    [
        line()[:40],
        b"\0" * 100,
        b"\xff\xfe{}",
        b"[" * 100_000,
        b'{"input": ["llvm"], "version": 0.2}',
        *(line(seconds=x) for x in (0, 0.0, True, "1", float("nan"), float("inf"), 10**400)),
        *(
            line(threads=True),
            line(sizes=[1.5]),
            line(features={"a": None}),
            line(time="now"),
            line(version=0),
            line(version=2),
        ),
        line(task="x" * RECORD_BYTES),
    ],
    ids=lambda bad: None if len(bad) < 20 else "line",
)
def test_a_bad_line_is_skipped_by_its_number_and_the_next_record_is_whole(path, bad):
    path.write_bytes(line() + b"\n\n" + bad)
    append_records(path, [ONE])
    with pytest.warns(UserWarning, match=r"not records: 3\. Line 3 (is|has) "):
        assert read_records(path) == [ONE, ONE]


def test_a_line_of_the_longest_length_is_a_record_and_a_longer_one_is_never_written(path):
    longest = replace(ONE, task="x" * (RECORD_BYTES - len(line(task=""))))
    append_records(path, [longest])
    with pytest.raises(tw.TuningError, match="longer than 1,048,576 bytes"):
        append_records(path, [replace(longest, task=longest.task + "x")])
    assert read_records(path) == [longest]


def test_an_endless_line_is_never_held_in_memory(path):
    path.write_bytes(line() + b"\n")
    os.truncate(path, 64 * RECORD_BYTES)
    tracemalloc.start()
    with pytest.warns(UserWarning, match=r"not records: 2\. Line 2 is longer"):
        assert read_records(path) == [ONE]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * RECORD_BYTES


def test_a_file_that_holds_only_torn_first_lines_can_be_resumed(path):
    path.write_bytes(b'{"ver\n' + line()[:30])
    with pytest.warns(UserWarning, match=r"not records: 1, 2\."):
        assert read_records(path) == []


def test_a_full_disk_leaves_the_file_as_it_was(path):
    append_records(path, [ONE])
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, limits[1]))  # room for part of a line
    try:
        with pytest.raises(tw.TuningError, match=r"earlier records are intact. Make room"):
            append_records(path, [ONE])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_full_disk_leaves_a_merge_undone(path):
    append_records(path, [ONE])
    append_records("more.jsonl", [replace(ONE, threads=3)])
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, limits[1]))
    try:
        with pytest.raises(tw.Error, match="has room"):
            merge_files(["more.jsonl"], path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert sorted(os.listdir()) == ["more.jsonl", "records.jsonl"]


def test_a_killed_writer_loses_no_record_that_it_finished_and_holds_no_lock(path):
    with writer(path, "a", -1) as process:
        finished = [int(process.stdout.readline()) for _ in range(30)]
        process.send_signal(signal.SIGKILL)
        finished += map(int, process.stdout)
    append_records(path, [ONE])
    with warnings.catch_warnings(action="ignore"):  # the line in flight may be torn
        tasks = [record.task for record in read_records(path)]
    assert (tasks[: len(finished)], tasks[-1]) == ([f"a {n}" for n in finished], ONE.task)


def test_two_writers_lose_nothing_while_the_file_is_read_pruned_and_merged_into(path):
    append_records(path, [ONE])
    append_records("more.jsonl", [replace(ONE, task="merged")])
    with writer(path, "a", 60) as a, writer(path, "b", 60) as b:
        a.stdout.readline()
        while a.poll() is None or b.poll() is None:
            prune_file(path)
            merge_files(["more.jsonl"], path)
            read_records(path)
    merge_files(["more.jsonl"], path)
    wanted = [ONE.task, "merged", *(f"{name} {n}" for name in "ab" for n in range(60))]
    assert sorted(record.task for record in read_records(path)) == sorted(wanted)


def test_a_writer_that_waited_for_a_rewrite_appends_to_the_new_file(path, monkeypatch):

    append_records(path, [ONE, replace(ONE, seconds=9.0)])
    flock, late = fcntl.flock, replace(ONE, task="late")

    def prune_first(file, mode):
        monkeypatch.setattr(fcntl, "flock", flock)
        (other := threading.Thread(target=prune_file, args=[path])).start()
        other.join()
        flock(file, mode)

    monkeypatch.setattr(fcntl, "flock", prune_first)
    append_records(path, [late])
    assert read_records(path) == [ONE, late]


def test_pruning_keeps_the_best_of_each_algorithm(path):
    kept = [line(seconds=1e-3), line(choices={"algorithm": "winograd4"}, seconds=5e-4)]
    kept += [line(threads=1), line(device="cuda/sm_75/40 units")]
    dropped = [line(), line(seconds=1e-9, checked=False), line(seconds=None, failure="hang", checked=False)]
    path.write_bytes(b"\n".join([*dropped, *kept]))
    path.chmod(0o660)
    assert prune_file(path) == (7, 4)
    assert path.read_bytes().splitlines() == kept
    assert path.stat().st_mode & 0o777 == 0o660


@pytest.mark.parametrize("name", NOT_UNDERSTOOD)
def test_pruning_and_merging_keep_what_they_do_not_understand_byte_for_byte(path, recwarn, name):
    best, odd = line(seconds=1e-3) + b"\n", NOT_UNDERSTOOD[name]
    path.write_bytes(best + line() + b"\n" + odd)
    for _ in range(2):
        merge_files([path], "all.jsonl")
        assert Path("all.jsonl").read_bytes() == path.read_bytes()
    prune_file(path)
    assert path.read_bytes() == best + odd
    assert any("kept" in str(warning.message) for warning in recwarn) != name.startswith("newer")
    Path("more.jsonl").write_bytes(more := line(threads=1) + b"\n")
    merge_files(["more.jsonl"], path)
    assert path.read_bytes() == best + odd + more


def test_pruning_a_file_with_no_readable_record_changes_nothing_and_says_why(path, capsys):
    path.write_bytes(text := line(threads="2") + b"\r\n" + line()[:50])
    with warnings.catch_warnings(action="default"):
        assert main(["records", "prune", "records.jsonl"]) == 0
    printed = capsys.readouterr()
    assert "Line 1 has '2' for 'threads', which must be a whole number." in printed.err
    assert "Kept 2 of the 2 lines" in printed.out and path.read_bytes() == text


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_is_read_merged_appended_to_and_pruned_as_a_clean_one(path, name):
    slower, other, late = (replace(ONE, seconds=1.0), replace(ONE, sizes=(4,)), replace(ONE, task="late"))
    append_records("clean.jsonl", [slower, ONE, other])
    path.write_bytes(saved := SAVED_AS[name](Path("clean.jsonl").read_bytes()))
    assert saved != Path("clean.jsonl").read_bytes()
    last = read_records(path)[-1]
    assert {type(n) for n in (last.threads, last.choices["rows"], *last.sizes)} == {int}
    assert merge_files([path], "clean.jsonl") == (0, 3)
    append_records(path, [late])
    assert path.read_bytes().startswith(saved) and read_records(path) == [slower, ONE, other, late]
    prune_file(path)
    assert read_records(path) == [ONE, other, late]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "command",
    [
        "records show records.jsonl",
        "records prune records.jsonl",
        "records merge more.jsonl -o records.jsonl",
        "tune model.onnx -o records.jsonl",
    ],
)
def test_a_file_that_is_not_utf8_is_refused_with_the_way_out(path, capsys, encoding, command):
    path.write_bytes(saved := (line() + b"\r\n").decode().encode(encoding))
    append_records("more.jsonl", [ONE])
    onnx.save(convolution()[0], "model.onnx")
    assert main(command.split()) == 1
    assert "save it again as UTF-8" in capsys.readouterr().err and path.read_bytes() == saved


def test_pruning_keeps_last_the_sizes_that_were_tuned_last(path):
    small, large = replace(ONE, sizes=(8,)), replace(ONE, sizes=(512,))
    append_records(path, [small, large, replace(small, checked=False)])
    prune_file(path)
    assert read_records(path) == [large, small]


def test_merging_adds_each_line_once_and_keeps_newer_ones(path, capsys):
    slower, other = line(seconds=1.0), line(threads=1)
    path.write_bytes(line())
    path.with_name("a.jsonl").write_bytes(b"\r\n".join([line(), slower, NEWER]))
    path.with_name("b.jsonl").write_bytes(b"\n".join([slower, other]))
    for added in (3, 0):
        assert main(["records", "merge", "a.jsonl", "b.jsonl", "records.jsonl", "-o", "records.jsonl"]) == 0
        assert f"Added {added} records to records.jsonl, which now has 4." in capsys.readouterr().out
        assert path.read_bytes().splitlines() == [line(), slower, NEWER, other]


def test_show_gives_each_tasks_best_and_its_failures_by_device(path, capsys):
    failed = replace(ONE, seconds=None, checked=False, failure="crash: status -11")
    gpu = replace(failed, device="cuda/sm_75/40 units", task="odd\x1b[2J\ud800", sizes=(4, 5))
    append_records(
        path, [replace(ONE, seconds=1.0), gpu, ONE, replace(ONE, seconds=1e-9, checked=False), failed]
    )
    assert main(["records", "show", "records.jsonl"]) == 0
    assert [" ".join(row.split()) for row in capsys.readouterr().out.splitlines()] == [
        *("cuda/sm_75/40 units", "records best (us) task", r"1 - odd\x1b[2J\ud800 at sizes 4, 5"),
        *("failed: 1 crash", "x86_64/haswell/avx2 at 2 threads", "records best (us) task"),
        *("4 2000.000 matmul()", "algorithm=direct rows=6", "failed: 1 crash"),
    ]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("prune notes.txt", "holds no tuning records"),
        ("merge records.jsonl -o notes.txt", "holds no tuning records"),
        ("merge records.jsonl notes.txt -o new.jsonl", "holds no tuning records"),
        ("merge records.jsonl gone.jsonl -o new.jsonl", "cannot read the tuning records 'gone.jsonl'"),
        ("prune gone.jsonl", "is not a file"),
        ("show .", "Is a directory"),
    ],
)
def test_a_wrong_file_is_refused_and_nothing_changes(path, capsys, command, reason):
    append_records(path, [ONE])
    path.with_name("notes.txt").write_text("precious")
    assert main(["records", *command.split()]) == 1
    assert reason in capsys.readouterr().err
    assert sorted(os.listdir()) == ["notes.txt", "records.jsonl"]
    assert path.with_name("notes.txt").read_text() == "precious"


@pytest.mark.slow
def test_two_tuners_share_a_file(path):
    model, feeds = convolution()
    onnx.save(model, "model.onnx")
    command = [sys.executable, "-m", "tilewright", "tune", "model.onnx", "-o", path, "--threads", "1"]
    tuners = [subprocess.Popen([*command, "--trials", "3"]) for _ in range(2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert [record.failure for record in read_records(path) if record.kind == "trial"] == [None] * 6
    assert_right(tw.compile(model, records=path, threads=1), model, feeds)
