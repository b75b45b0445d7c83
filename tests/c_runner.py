"""Build C with every warning as an error and with the sanitizers, and run static programs."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
SANITIZED = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

# Each array is an allocation of its exact size, so that a stray access is seen.
_MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#define RUN(entry, ...) do { \
    static const size_t bytes[] = {__VA_ARGS__}; \
    enum { COUNT = sizeof bytes / sizeof *bytes }; \
    void *arrays[COUNT]; \
    for (int n = 0; n < COUNT; ++n) \
        if (fread(arrays[n] = malloc(bytes[n]), 1, bytes[n], stdin) != bytes[n]) return 2; \
    if (entry(arrays[0], arrays + 1)) return 3; \
    for (int n = 0; n < COUNT; ++n) { fwrite(arrays[n], 1, bytes[n], stdout); free(arrays[n]); } \
} while (0)
"""


def check(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, f"status {done.returncode}: {done.stderr.decode(errors='replace')[:4000]}"
    return done.stdout


def run_static(jobs, compiler="clang-19", flags=("-O0", *SANITIZED)):
    """The outputs of each (StaticProgram, inputs). All are built as one file, since that is quicker."""
    sources, calls, arrays = [], [], []
    for number, (program, inputs) in enumerate(jobs):
        outputs = [
            np.full(int(np.prod(x.shape)) * np.dtype(x.dtype).itemsize, 255, "u1") for x in program.outputs
        ]
        arrays.append([program.constants, *inputs, *outputs])
        sources.append(program.source.replace("tw_", f"tw{number}_"))
        calls.append(f"RUN(tw{number}_main, {', '.join(str(x.nbytes) for x in arrays[-1])});")
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "all.c"), Path(folder, "all")
        source.write_text("\n".join([*sources, _MAIN, "int main(void) {", *calls, "return 0; }\n"]))
        check(compiler, *STRICT, *flags, source, "-o", binary, "-lm")
        rest = memoryview(check(binary, input=b"".join(x.tobytes() for some in arrays for x in some)))
    results = []
    for (program, inputs), some in zip(jobs, arrays):
        after = []
        for array in some:
            after.append(rest[: array.nbytes])
            rest = rest[array.nbytes :]
        assert after[1 : 1 + len(inputs)] == [x.tobytes() for x in inputs], "an input was written"
        written = zip(after[1 + len(inputs) :], program.outputs, strict=True)
        results.append([np.frombuffer(data, spec.dtype).reshape(spec.shape) for data, spec in written])
    return results
