import os
import tempfile

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's caches."""
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TILEWRIGHT_CACHE_SIZE"] = "0"  # so that no test is served another's model


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """What a command prints must not depend on how busy the machine is."""
    monkeypatch.setattr("tilewright.activity.QUIET_SECONDS", float("inf"))


def pytest_configure(config):
    """OpenCL reads these as it loads, which may be while tests are collected."""
    folder = tempfile.TemporaryDirectory(prefix="tilewright-pocl-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ.update(POCL_CACHE_DIR=folder.name, PYOPENCL_NO_CACHE="1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI every tool is installed, so a skipped test is a failure unless it needs a real GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
