import os

import pytest

from tilewright.runtime import host


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, [8, 2]),
        ("0::/hidden", {"cpu.max": "50000 100000"}, [1]),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ("2:cpu:/\n1:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_are_read_from_either_cgroup_version(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host.cgroup_quotas(tmp_path / "membership", tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "expected"), [([], 3), ([8, 2], 2)])
def test_the_tighter_of_affinity_and_quota_counts(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4}, raising=False)
    monkeypatch.setattr(host, "cgroup_quotas", lambda *_: quotas)
    assert host.available_threads() == expected


def siblings(*groups):
    return {f"system/cpu/cpu{n}/topology/thread_siblings_list": str(group) for group in groups for n in group}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        ({}, {0, 1, 2}, 3),
        (siblings((0, 2), (1, 3)), {0, 1, 2, 3}, 2),
        (siblings((0, 2), (1, 3)), {0, 1}, 2),
        (siblings((0, 1), (2, 3), (4,), (5,)) | {"cpu_core/cpus": "0-2,3"}, set(range(6)), 2),
        (siblings((0, 1), (4,), (5,)) | {"cpu_core/cpus": "0-1"}, {4, 5}, 2),
        ({f"system/cpu/cpu{n}/cpu_capacity": x for n, x in enumerate(["400", "870", "1024"])}, {0, 1, 2}, 2),
    ],
    ids=[
        "no topology",
        "two threads a core",
        "one thread of each",
        "hybrid",
        "only small cores",
        "big.LITTLE",
    ],
)
def test_physical_performance_cores_are_counted(tmp_path, files, allowed, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.performance_cores(tmp_path, allowed) == cores
