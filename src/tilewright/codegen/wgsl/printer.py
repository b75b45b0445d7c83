"""One legalised launch as a shader that stands alone."""

from collections.abc import Iterator

from tilewright.codegen.wgsl.arithmetic import helpers_of, type_of
from tilewright.codegen.wgsl.memory import Memory
from tilewright.codegen.wgsl.values import WgslValues
from tilewright.errors import UnsupportedError
from tilewright.ir import loops
from tilewright.ir.index import Index, Var, index, known
from tilewright.ir.loops import Access, Block, Buffer, Statement
from tilewright.ir.node import Expr, walk
from tilewright.lower.gpu import LaunchLoops
from tilewright.runtime.gpu.webgpu_limits import MOST_BLOCKS, UNIFORM_WORDS

_ENTRY = """\
@compute @workgroup_size{threads}
fn main(@builtin(workgroup_id) tw_group: vec3u, @builtin(local_invocation_id) tw_thread: vec3u) {{
"""
# Undoes the driver's folding of a long x axis into z.
_UNFOLDED = f"""\
let tw_rows = (u32(tw_sizes[0].x) + {MOST_BLOCKS - 1}u) / {MOST_BLOCKS}u;
let tw_block = vec3u(tw_group.x + tw_group.z % tw_rows * {MOST_BLOCKS}u, tw_group.y, tw_group.z / tw_rows);
if (tw_block.x >= u32(tw_sizes[0].x)) {{ return; }}"""


def print_wgsl(launch: LaunchLoops) -> str:
    function, memories = launch.function, _memories(launch)
    values, declared, first = WgslValues(memories, launch.shared), [], []
    for slot, buffer in enumerate(function.buffers, 1):
        memory, mode = memories[buffer], "read_write" if buffer in launch.written else "read"
        declared.append(
            f"@group(0) @binding({slot}) var<storage, {mode}> {memory.name}: array<{memory.element}>;"
        )
        first.append(f"_ = &{memory.name};")  # a binding that is never used could not be given
    for pool in {memories[buffer] for buffer in launch.shared if buffer in memories}:
        count = launch.shared_bytes // (4 * pool.unit)
        declared.append(f"var<workgroup> {pool.name}: array<{pool.element}, {count}>;")
    is_folded = index(launch.grid[0]).range[1] > MOST_BLOCKS
    first += _UNFOLDED.splitlines() if is_folded else ["_ = &tw_sizes;", "let tw_block = tw_group;"]
    for var in dict.fromkeys(x for x in function.sizes if isinstance(x, Var)):
        word = 1 + function.sizes.index(var)
        first.append(f"let {values.name(var)} = tw_sizes[{word // 4}][{word % 4}];")
    printer = _Printer(values)
    body = "".join(f"  {line}\n" for line in (*first, *printer.block(function.body)))
    if printer.agrees:
        declared.append("var<workgroup> tw_agreed: i32;")
    sizes = f"@group(0) @binding(0) var<uniform> tw_sizes: array<vec4i, {UNIFORM_WORDS // 4}>;"
    entry = _ENTRY.format(threads=launch.threads)
    return "\n".join([sizes, *declared, "", "".join(helpers_of(body)), f"{entry}{body}}}\n"])


def _memories(launch: LaunchLoops) -> dict[Buffer, Memory]:
    """The shared buffers lie in one, as lowering placed them."""
    body = launch.function.body
    stores = [x for x in loops.statements(body) if isinstance(x, loops.Store)]
    touched, written = list(loops.accesses(body)), [target for x in stores for target in x.targets]
    groups = {f"tw_buffer{k}": {buffer} for k, buffer in enumerate(launch.function.buffers)}
    found: dict[Buffer, Memory] = {}
    for name, buffers in (groups | {"tw_shared": set(launch.shared)}).items():
        types = [[x.dtype for x in some if loops.buffer_of(x) in buffers] for some in (touched, written)]
        found |= dict.fromkeys(buffers, Memory.of(name, *types))
    return found


class _Printer:
    def __init__(self, values: WgslValues) -> None:
        self.values, self.agrees = values, False

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            yield from self._statement(statement)

    def _statement(self, statement: Statement) -> Iterator[str]:
        values = self.values
        match statement:
            case loops.For(var, body, "thread", axis):
                yield from self._scope("", body, f"let {values.name(var)} = i32(tw_{axis});")
            case loops.For(var, body):
                name, stop = values.name(var), self._steering(index(var.size), statement)
                yield from values.end_statement()
                yield from self._scope(f"for (var {name} = 0i; {name} < {stop}; {name}++) ", body)
            case loops.If(condition, body, otherwise):
                test = self._steering(condition, statement)
                yield from values.end_statement()
                yield from self._scope(f"if ({test}) ", body)
                if otherwise:
                    yield from self._scope("else ", otherwise)
            case loops.While(condition, body):
                outer, test = dict(values.indices), self._steering(condition, statement)
                yield from self._scope("loop ", body, *values.end_statement(), f"if (!{test}) {{ break; }}")
                values.indices = outer
            case loops.Let(var, value):
                line = f"let {values.name(var)} = {values.narrow(value)};"
                yield from (*values.end_statement(), line)
            case loops.Store(targets, results):
                lines = [values.store(x, y) for x, y in zip(targets, results) if isinstance(x, Access)]
                yield from (*values.end_statement(), *filter(None, lines))
            case loops.Allocate(buffer, body):
                kind = f"array<{type_of(buffer.dtype)}, {max(known(buffer.elements), 1)}>"
                yield from self._scope("", body, f"var {values.name(buffer)}: {kind};")
            case loops.CooperativeStage(_, body):
                has_names = any(isinstance(x, loops.Let) for x in body)
                yield from self._scope("", body) if has_names else self.block(body)
            case loops.Barrier():
                yield "workgroupBarrier();"
            case loops.Prefetch():
                pass
            case _:
                raise UnsupportedError(f"WebGPU has no form of a {type(statement).__name__} statement.")

    def _scope(self, head: str, body: Block, *first: str) -> Iterator[str]:
        outer = dict(self.values.indices)
        yield from (f"{head}{{", *(f"  {line}" for line in (*first, *self.block(body))), "}")
        self.values.indices = outer

    def _steering(self, expr: Expr, statement: Statement) -> str:
        """A test or an extent. Round a barrier, WGSL must be able to prove that all threads agree on it.

        They do agree, but the proof fails for what they read, so then one of them tells the others.
        """
        values = self.values
        text = values.narrow(expr) if isinstance(expr, Index) else values.text(expr)
        is_read = any(isinstance(x, Access) for x in walk([expr]))
        if not is_read or not loops.contains((statement,), loops.Barrier):
            return text
        self.agrees = True
        values.lines.append(f"if (all(tw_thread == vec3u())) {{ tw_agreed = i32({text}); }}")
        agreed = values.define("workgroupUniformLoad(&tw_agreed)")
        return agreed if isinstance(expr, Index) else f"bool({agreed})"
