"""From C source and objects to a shared and a static library, by zig or the system's compiler."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.activity import announce
from tilewright.deploy.engine import Engine
from tilewright.deploy.platforms import Platform
from tilewright.deploy.source import FUNCTIONS
from tilewright.errors import Error, TargetError, install_command
from tilewright.runtime.host import host_triple, platform

_INSTALL = install_command("export")
_SYSTEM_LIBRARIES = {"linux": ("m", "pthread"), "macos": (), "windows": ()}


@dataclass(frozen=True)
class Toolchain:
    platform: Platform
    compiler: tuple[str, ...]  # which also links
    archiver: tuple[str, ...]
    finishing: tuple[str, ...] = ()  # flags for the shared library alone

    def system_libraries(self, engine: Engine) -> tuple[str, ...]:
        return (*engine.libraries, *_SYSTEM_LIBRARIES[self.platform.system])

    def build(self, name: str, source: str, engine: Engine, folder: Path) -> list[str]:
        """Build in an empty folder, and return the names of the libraries there."""
        announce("building the libraries", f" for {self.platform}", silent=True)
        objects = {f"{name}_{k}.o": image for k, image in enumerate(engine.objects)}
        exports = "".join(f"{name}_{function}\n" for function in FUNCTIONS)
        texts = {"runtime.c": source, "exports.def": f"EXPORTS\n{exports}"}
        for path, data in (objects | {path: text.encode() for path, text in texts.items()}).items():
            (folder / path).write_bytes(data)
        # With no protector or fortified calls, the static library links under any tool chain.
        plain = ("-O2", "-g0", "-fPIC", "-fno-stack-protector", "-U_FORTIFY_SOURCE")
        _run([*self.compiler, "-std=gnu99", *plain, "-c", "runtime.c", "-o", f"{name}.o"], folder)

        shared, static, parts = self.platform.shared(name), f"lib{name}.a", [f"{name}.o", *objects]
        flags = {
            "linux": (f"-Wl,-soname,{shared}", "-Wl,-z,noexecstack", "-Wl,--as-needed"),
            "macos": (f"-Wl,-install_name,@rpath/{shared}", "-Wl,-headerpad_max_install_names"),
            "windows": ("exports.def", f"-Wl,--out-implib,{name}.lib"),
        }[self.platform.system]
        libraries = [f"-l{library}" for library in self.system_libraries(engine)]
        _run(
            [*self.compiler, "-O2", *self.finishing, "-shared", *parts, *flags, *libraries, "-o", shared],
            folder,
        )
        _run([*self.archiver, "rcs", static, *parts], folder)
        return [shared, static, *[f"{name}.lib"] * (self.platform.system == "windows")]


def find_toolchain(wanted: Platform) -> Toolchain:
    """zig comes first, since what it builds also loads on systems that are older than this one."""
    finishing = {"linux": ("-s", "-Wl,-z,defs"), "macos": ("-Wl,-x",), "windows": ("-s",)}[wanted.system]
    if importlib.util.find_spec("ziglang"):
        zig = (sys.executable, "-m", "ziglang")
        archive = "darwin" if wanted.system == "macos" else "gnu"
        return Toolchain(
            wanted, (*zig, "cc", "-target", wanted.zig), (*zig, "ar", f"--format={archive}"), finishing
        )
    if platform(wanted.triple) != platform(host_triple()) or wanted.system == "windows":
        raise TargetError(f"exporting for {wanted} needs zig. Install it with: {_INSTALL}")
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if not (compiler and (archiver := shutil.which("ar"))):
        raise TargetError(f"exporting needs zig, or else `cc` and `ar`. Install zig with: {_INSTALL}")
    return Toolchain(wanted, (compiler,), (archiver,), finishing)


def _run(command: Sequence[str], folder: Path) -> None:
    # zig would otherwise look up the tree for a project, and fill that project's cache.
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    try:
        subprocess.run(
            command, cwd=folder, env=environment, check=True, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise Error(f"cannot start {command[0]}: {error.strerror or error}. Try: {_INSTALL}") from error
    except subprocess.CalledProcessError as error:
        raise Error(
            f"`{' '.join(command[:6])} ...` failed:\n{error.stderr.strip()[-4000:]}\n"
            "  Check that the disk has room, and that zig can write its cache (ZIG_GLOBAL_CACHE_DIR)."
        ) from None
