"""A static program as the files of a folder."""

import re

from tilewright.assemble.static import StaticProgram
from tilewright.deploy.engine import Engine, c_array, c_string, shipped
from tilewright.deploy.folder import Files
from tilewright.deploy.naming import for_model
from tilewright.deploy.portable.embedding import embedded_weights
from tilewright.deploy.portable.program import static_program
from tilewright.deploy.source import model_tables
from tilewright.deploy.weights import weights_file
from tilewright.driver import Options
from tilewright.frontend.reading import Source
from tilewright.ir.stage import Tensor
from tilewright.schedule import Schedule

MOST_EMBEDDED_BYTES = 16 << 20  # a C compiler needs some 50 times as much memory to read them
_LONGEST_MESSAGE = 1000  # C promises only so long a string, and an error holds no more
_PARTS = ("native/ports.c", "native/checksum.c", "portable/runtime.c")


def portable_files(
    what: Source | Schedule | list[Tensor] | tuple[Tensor, ...], name: str, target: str, options: Options
) -> Files:
    program = static_program(what, target, options)
    embeds, weights = program.constants.size <= MOST_EMBEDDED_BYTES, weights_file([program.constants])
    sizes = {
        "arena": str(program.arena_bytes),
        "external": "" if embeds else f"#define {name.upper()}_EXTERNAL_WEIGHTS 1\n",
    }
    files: Files = {
        f"{name}.h": for_model("portable/notes.h", name, **sizes) + for_model("package/model.h", name),
        f"{name}.c": _source(program, name, weights.table).encode(),
        f"{name}.weights": weights.chunks,
        "example.c": for_model("portable/example.c", name),
    }
    return {**files, f"{name}_weights.h": embedded_weights(program).encode()} if embeds else files


def _source(program: StaticProgram, name: str, weights_table: str) -> str:
    public = dict.fromkeys(re.findall(r"\b(tw|TW)_(\w+)", shipped("package/model.h")))
    engine = Engine("cpu", program.inputs, program.outputs, program.source, (program.constants,))
    return "".join(
        [
            f"/* A model compiled by Tilewright. {name}.h says how to use it. */\n",
            f'#include "{name}.h"\n\n#include <stdarg.h>\n#include <stdio.h>\n',
            program.source,
            "\n/* ---- The interface */\n\n",
            *(
                f"#define {ours}_{rest} {name if ours == 'tw' else name.upper()}_{rest}\n"
                for ours, rest in public
            ),
            f"#ifndef {name.upper()}_EXTERNAL_WEIGHTS\n",
            f'#define TW_EMBEDS\n#include "{name}_weights.h"\n#endif\n',
            "#define TW_PAGE 4096\n",
            *model_tables(name, engine),
            weights_table,
            c_array(
                "const char *", "tw_failures", (c_string(x[:_LONGEST_MESSAGE]) for x in program.failures)
            ),
            *(f"\n{shipped(part)}" for part in _PARTS),
        ]
    )
