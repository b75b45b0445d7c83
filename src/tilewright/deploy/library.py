"""An engine as the files of a library: binaries, weights, headers, an example and packages."""

import tempfile
from pathlib import Path

from tilewright.deploy.engine import Engine, for_model, swift_module
from tilewright.deploy.folder import Files
from tilewright.deploy.source import library_source, weights_file
from tilewright.deploy.toolchain import Toolchain
from tilewright.errors import Error


def library_files(engine: Engine, name: str, toolchain: Toolchain) -> Files:
    weights, platform, module = weights_file(engine.weights), toolchain.platform, swift_module(name)
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
            built = toolchain.build(name, library_source(name, engine, weights), engine, Path(scratch))
            binaries = {path: Path(scratch, path).read_bytes() for path in built}
    except OSError as error:
        raise Error(f"cannot build in a temporary folder: {error}. Make room, or set TMPDIR.") from error

    templates = {
        f"{name}.h": "model.h",
        f"{name}.hpp": "model.hpp",
        "example.c": "example.c",
        f"{name}Config.cmake": "Config.cmake",
    }
    if platform.system != "windows":  # where Swift cannot link MinGW's archives
        templates |= {
            "Package.swift": "Package.swift",
            f"swift/C{module}/module.modulemap": "module.modulemap",
            f"swift/{module}/{module}.swift": "Model.swift",
        }
    libraries = toolchain.system_libraries(engine)
    others = [*built, *(path for path in templates if not path.endswith(".swift"))]
    fields = {
        "others": ", ".join(f'"{path}"' for path in others),
        "shared": platform.shared(name),
        "soname": f"@rpath/{platform.shared(name)}" if platform.system == "macos" else platform.shared(name),
        "libraries": ";".join(libraries),
        "links": "".join(f'    link "{library}"\n' for library in libraries),
    }
    texts = {path: for_model(f"package/{template}", name, **fields) for path, template in templates.items()}
    return {**binaries, f"{name}.weights": weights.chunks, **texts, **engine.files}
