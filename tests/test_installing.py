"""What is said about installing is true, on each system."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import llvmlite
from packaging.requirements import Requirement

from tilewright.deploy.cpu_engine import _feature
from tilewright.errors import REQUIREMENTS
from tilewright.runtime import host
from tilewright.target import parse_target

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_messages_name_the_packages_of_each_extra():
    for extra, named in REQUIREMENTS.items():
        assert list(named) == [line.partition(";")[0] for line in PROJECT["optional-dependencies"][extra]]


def test_nothing_says_to_install_tilewright_by_its_name():
    """That name is not ours in the package index."""
    patterns = (
        "*.md",
        *(f"{top}/**/*.{kind}" for top in ("docs", "src", "examples") for kind in ("md", "py")),
    )
    files = [file for pattern in patterns for file in ROOT.glob(pattern) if file.name != "CHANGELOG.md"]
    assert (
        files and [x for x in files if re.search(r"tilewright\[|install \W?tilewright", x.read_text())] == []
    )


def test_llvmlite_is_capped_at_the_tested_release_and_at_an_intel_macs_last_wheel():
    def allows(version, system, machine):
        found = [x for x in map(Requirement, PROJECT["dependencies"]) if x.name == "llvmlite"]
        where = {"sys_platform": system, "platform_machine": machine}
        return all(version in x.specifier for x in found if not x.marker or x.marker.evaluate(where))

    assert allows(llvmlite.__version__, "linux", "x86_64") and not allows("1.0", "linux", "x86_64")
    assert allows("0.45.1", "darwin", "x86_64") and not allows("0.46.0", "darwin", "x86_64")
    assert allows("0.46.0", "darwin", "arm64")


def test_on_windows_every_way_in_says_to_use_wsl():
    script = """
import sys
from tilewright.cli import main
import tilewright as tw
sys.platform, sys.modules["fcntl"] = "win32", None
for name in ("load", "compile", "build", "export", "InferenceSession"):
    try:
        getattr(tw, name)
    except tw.UnsupportedError as error:
        print(error, file=sys.stderr)
sys.exit(main(["run", "model.tw"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("use WSL")) == (1, 6) and "Traceback" not in done.stderr


def test_macos_11_which_reports_no_arm_features_runs_code_for_the_m1(monkeypatch):
    m1, m2 = (set(parse_target(f"apple/{chip}-cpu").required_features) for chip in ("m1", "m2"))
    monkeypatch.setattr(host, "host_triple", lambda: "arm64-apple-darwin20.6.0")
    monkeypatch.setattr(host, "sysctl", lambda name: 0)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert host.host_features.__wrapped__() == m1
    assert {name for name in m2 if "hw.optional" in _feature(name, "aarch64")} == m2 - m1 == {"bf16", "i8mm"}
