"""Small hand-written programs for the runtime's tests."""

import dataclasses
import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from tilewright.runtime import Program, TensorSpec, allocate
from tilewright.runtime.host import host_triple
from tilewright.runtime.link import compile_unoptimised

PRELUDE = """
%Context = type { ptr, ptr, ptr, i64 }

define internal ptr @tensor(ptr %tensors, i64 %index) {
  %slot = getelementptr ptr, ptr %tensors, i64 %index
  %tensor = load ptr, ptr %slot
  ret ptr %tensor
}
define internal ptr @scratch(ptr %context, i64 %thread) {
  %fields = load %Context, ptr %context
  %base = extractvalue %Context %fields, 2
  %stride = extractvalue %Context %fields, 3
  %offset = mul i64 %thread, %stride
  %scratch = getelementptr i8, ptr %base, i64 %offset
  ret ptr %scratch
}
define internal void @parallel(ptr %context, ptr %task, ptr %closure, i64 %count) {
  %fields = load %Context, ptr %context
  %parallel_for = extractvalue %Context %fields, 0
  %pool = extractvalue %Context %fields, 1
  call void %parallel_for(ptr %pool, ptr %task, ptr %closure, i64 %count)
  ret void
}
"""

SIZE = 1031

# y = x * constants[0], by way of each thread's scratch and the arena. Fails if x[0] is -1.
_SCALE = f"""
define internal void @task(ptr %closure, i64 %begin, i64 %end, i64 %thread) {{
entry:
  %fields = load [4 x ptr], ptr %closure
  %context = extractvalue [4 x ptr] %fields, 0
  %constants = extractvalue [4 x ptr] %fields, 1
  %from = extractvalue [4 x ptr] %fields, 2
  %to = extractvalue [4 x ptr] %fields, 3
  %scratch = call ptr @scratch(ptr %context, i64 %thread)
  %factor = load float, ptr %constants
  br label %loop
loop:
  %i = phi i64 [%begin, %entry], [%next, %loop]
  %from.i = getelementptr float, ptr %from, i64 %i
  %to.i = getelementptr float, ptr %to, i64 %i
  %value = load float, ptr %from.i
  store volatile float %value, ptr %scratch
  %kept = load volatile float, ptr %scratch
  %scaled = fmul float %kept, %factor
  store float %scaled, ptr %to.i
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
declare ptr @memcpy(ptr, ptr, i64)
define i32 @tw_main(ptr %context, ptr %constants, ptr %arena, ptr %tensors) {{
  %x = call ptr @tensor(ptr %tensors, i64 0)
  %y = call ptr @tensor(ptr %tensors, i64 1)
  %closure = alloca [4 x ptr]
  %a = insertvalue [4 x ptr] poison, ptr %context, 0
  %b = insertvalue [4 x ptr] %a, ptr %constants, 1
  %c = insertvalue [4 x ptr] %b, ptr %x, 2
  %d = insertvalue [4 x ptr] %c, ptr %arena, 3
  store [4 x ptr] %d, ptr %closure
  call void @parallel(ptr %context, ptr @task, ptr %closure, i64 {SIZE})
  call ptr @memcpy(ptr %y, ptr %arena, i64 {4 * SIZE})
  %first = load float, ptr %x
  %bad = fcmp oeq float %first, -1.0
  %status = zext i1 %bad to i32
  ret i32 %status
}}
"""


def build(*sources, **fields):
    """A Program with one object for each source."""
    objects = tuple(compile_unoptimised(PRELUDE + source, host_triple()) for source in sources)
    blank = Program(host_triple(), (), objects, (), (), allocate(0), 0, 0, (), 2)
    return dataclasses.replace(blank, **fields)


def main(body):
    return f"define i32 @tw_main(ptr %context, ptr %constants, ptr %arena, ptr %tensors) {{\n{body}\n}}"


@functools.cache
def triple_it():
    """y = 3 * x."""
    constants = allocate(64)
    constants.view(np.float32)[0] = 3
    return build(
        _SCALE,
        inputs=(TensorSpec("pixels", (SIZE,), "float32"),),
        outputs=(TensorSpec("y", (SIZE,), "float32"),),
        constants=constants,
        arena_bytes=4 * SIZE,
        scratch_bytes=64,
        failures=("the first pixel is -1",),
    )


def identity(shape, dtype):
    nbytes = np.empty(shape, dtype).nbytes
    body = f"""
      %x = call ptr @tensor(ptr %tensors, i64 0)
      %y = call ptr @tensor(ptr %tensors, i64 1)
      call ptr @memcpy(ptr %y, ptr %x, i64 {nbytes})
      ret i32 0"""
    specs = {"inputs": (TensorSpec("x", shape, dtype),), "outputs": (TensorSpec("y", shape, dtype),)}
    return build("declare ptr @memcpy(ptr, ptr, i64)\n" + main(body), **specs)


def check(model, seed=0):
    """Run a model of `triple_it` on an input that no other seed shares."""
    x = np.arange(SIZE, dtype=np.float32) + seed
    assert np.array_equal(model.run({"pixels": x})["y"], 3 * x)


def run_alone(script):
    """Run a script in a process of its own, which must end cleanly and quietly."""
    header = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", header + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
