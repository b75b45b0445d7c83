"""A library's files: binaries, built by zig or the system's compiler, with weights, headers and packages."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.activity import announce
from tilewright.deploy.engine import EngineCode, for_model, swift_module
from tilewright.deploy.folder import Files
from tilewright.deploy.platforms import Platform
from tilewright.deploy.source import FUNCTIONS, library_source, weights_file
from tilewright.errors import Error, TargetError, install_command
from tilewright.runtime.host import host_triple, platform

_INSTALL = install_command("export")
_SYSTEM_LIBRARIES = {"linux": ("m", "pthread"), "macos": (), "windows": ()}


def library_files(engine: EngineCode, name: str, toolchain: "Toolchain") -> Files:
    weights, platform, module = weights_file(engine.weights), toolchain.platform, swift_module(name)
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
            built = toolchain.build(name, library_source(name, engine, weights), engine, Path(scratch))
            binaries = {path: Path(scratch, path).read_bytes() for path in built}
    except OSError as error:
        raise Error(f"cannot build in a temporary folder: {error}. Make room, or set TMPDIR.") from error

    state = next((k for k, spec in enumerate(engine.inputs) if spec.in_place), None)
    templates = {
        f"{name}.h": "model.h",
        f"{name}.hpp": "model.hpp",
        "example.c": "example.c" if state is None else "generate.c",
        f"{name}Config.cmake": "Config.cmake",
    }
    # Swift cannot link MinGW's archives, and its wrapper copies each input, which would lose a state.
    if platform.system != "windows" and state is None:
        templates |= {
            "Package.swift": "Package.swift",
            f"swift/C{module}/module.modulemap": "module.modulemap",
            f"swift/{module}/{module}.swift": "Model.swift",
        }
    libraries = toolchain.system_libraries(engine)
    others = [*built, *(path for path in templates if not path.endswith(".swift"))]
    fields = {
        "state": str(-1 if state is None else state),
        "others": ", ".join(f'"{path}"' for path in others),
        "shared": platform.shared(name),
        "soname": f"@rpath/{platform.shared(name)}" if platform.system == "macos" else platform.shared(name),
        "libraries": ";".join(libraries),
        "links": "".join(f'    link "{library}"\n' for library in libraries),
    }
    texts = {path: for_model(f"package/{template}", name, **fields) for path, template in templates.items()}
    return {**binaries, f"{name}.weights": weights.chunks, **texts, **engine.files}


@dataclass(frozen=True)
class Toolchain:
    platform: Platform
    compiler: tuple[str, ...]  # which also links
    archiver: tuple[str, ...]
    finishing: tuple[str, ...] = ()  # flags for the shared library alone

    def system_libraries(self, engine: EngineCode) -> tuple[str, ...]:
        return (*engine.libraries, *_SYSTEM_LIBRARIES[self.platform.system])

    def build(self, name: str, source: str, engine: EngineCode, folder: Path) -> list[str]:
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
        linker = (*self.compiler, "-O2", *self.finishing, "-shared")
        _run([*linker, *parts, *flags, *libraries, "-o", shared], folder)
        _run([*self.archiver, "rcs", static, *parts], folder)
        return [shared, static, f"{name}.lib"] if self.platform.system == "windows" else [shared, static]


def find_toolchain(wanted: Platform) -> Toolchain:
    """zig comes first, since what it builds also loads on systems that are older than this one."""
    finishing = {"linux": ("-s", "-Wl,-z,defs"), "macos": ("-Wl,-x",), "windows": ("-s",)}[wanted.system]
    if importlib.util.find_spec("ziglang"):
        zig = (sys.executable, "-m", "ziglang")
        archive = "darwin" if wanted.system == "macos" else "gnu"
        archiver = (*zig, "ar", f"--format={archive}")
        return Toolchain(wanted, (*zig, "cc", "-target", wanted.zig), archiver, finishing)
    if platform(wanted.triple) != platform(host_triple()) or wanted.system == "windows":
        raise TargetError(f"exporting for {wanted} needs zig. Install it with: {_INSTALL}")
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    ar = shutil.which("ar")
    if not (compiler and ar):
        raise TargetError(f"exporting needs zig, or else `cc` and `ar`. Install zig with: {_INSTALL}")
    return Toolchain(wanted, (compiler,), (ar,), finishing)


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
