"""Tensor cores: a matrix product as `mma.sync` on fragments in registers, or as `wgmma` on shared memory.

Hopper's products and launches run asynchronously, so the fences and waits that they need are here too.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from tilewright.ir.expr import Array, cast, const, itemsize, op
from tilewright.ir.index import Index, Size, Var, index, index_at, is_aligned_run, known
from tilewright.ir.loops import (
    Access,
    Allocate,
    Barrier,
    Block,
    CooperativeStage,
    For,
    Instruction,
    MatrixProduct,
    Statement,
    access,
    address_of,
    allocating,
    buffer_of,
    buffers_in,
    map_statements,
    nested,
    statements,
)
from tilewright.ir.node import Expr, substitute
from tilewright.lower.storage import scratch
from tilewright.schedule.plan import refuse
from tilewright.target.gpu import Gpu
from tilewright.target.instructions import MATRIX_INSTRUCTIONS, matrix_instructions

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "uint8": "u8", "int8": "s8"}
WAIT_FOR_EARLIER_PRODUCTS = Instruction("wgmma.wait_group.sync.aligned 1;")


def expand_products(block: Block, thread: Var, gpu: Gpu) -> Block:
    """`thread` is the number along thread.x."""

    def expanded(product: Statement) -> Block:
        if not isinstance(product, MatrixProduct):
            return (product,)
        name, types = product.instruction, (product.left.dtype, product.right.dtype)
        if name not in (usable := matrix_instructions(gpu, types)):
            others = ", ".join(usable) or "no matrix instruction"
            refuse(f"{gpu.device} lacks {name}. It has: {others} for {types[0]}.")
        if thread.size != (needed := MATRIX_INSTRUCTIONS[name].threads):
            refuse(
                f"{name} takes all of thread.x, as {needed} threads, but a loop binds {thread.size} to it."
            )
        row, column, depth = product.axes
        left, right = _SharedTile(product.left, row, depth), _SharedTile(product.right, column, depth)
        if MATRIX_INSTRUCTIONS[name].asynchronous:
            return _by_descriptors(product, left, right)
        return _by_fragments(product, left, right, thread, gpu.capability >= 80)

    return map_statements(block, expanded)


def wait_for_products(product: MatrixProduct) -> Block:
    """The empty instruction keeps the compiler from reading an accumulator before the wait."""
    rows, columns, _ = (known(axis.size) for axis in product.axes)
    slot = Var("slot", rows * columns // MATRIX_INSTRUCTIONS[product.instruction].threads)
    hold = Instruction("", _accumulators(product, slot, 1), updates=True)
    return (Instruction("wgmma.wait_group.sync.aligned 0;"), *nested([slot], (hold,)))


class _SharedTile:
    """A tile in shared memory. `own` runs over its rows, or over its columns."""

    def __init__(self, element: Expr, own: Var, depth: Var) -> None:
        assert isinstance(element, Access)
        self.element, self.own, self.depth, self.buffer = element, own, depth, buffer_of(element)
        self.run = 16 // itemsize(element.dtype)  # the elements of a row that ldmatrix reads
        self.transposed = not self._has_runs(depth)
        if self.transposed and itemsize(element.dtype) == 1:
            refuse(
                f"a matrix instruction reads the bytes of {self.buffer.name!r} in aligned runs of 16 "
                "along the reduction. Give it a shared cache_read that is laid out so."
            )
        if self.buffer.scope != "shared" or (self.transposed and not self._has_runs(own)):
            refuse(
                f"a matrix instruction reads {self.buffer.name!r} from shared memory, in aligned runs of 8 "
                "elements. Give it a shared cache_read whose rows are multiples of 8 long."
            )

    def at(self, own: Size, depth: Size) -> Access:
        found = substitute(self.element, {self.own: index(own), self.depth: index(depth)})
        assert isinstance(found, Access)
        return found

    def stride(self, own: int, depth: int) -> int:
        """In bytes, from the tile's first element."""
        gap = self.at(own, depth).indices[0] - self.at(0, 0).indices[0]
        return -1 if gap.terms else 2 * gap.offset

    def _has_runs(self, var: Var) -> bool:
        run, step = Var("run", known(var.size) // self.run), Var("step", self.run)
        return is_aligned_run(index_at(self.element.indices[0], {var: run * self.run + step}), step)


def _accumulators(product: MatrixProduct, start: Size, count: int) -> tuple[Expr, ...]:
    first = product.accumulators
    assert isinstance(first, Access)
    return tuple(access(first.array, [first.indices[0] + start + n]) for n in range(count))


def _registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(start, start + count)) + "}"


def _types(product: MatrixProduct) -> str:
    return f"{_PTX_TYPES[product.left.dtype]}.{_PTX_TYPES[product.right.dtype]}"


def _by_fragments(
    product: MatrixProduct, left: _SharedTile, right: _SharedTile, lane: Var, whole_steps: bool
) -> Block:
    """A step takes 32 bytes of each row. Before Ampere, an instruction takes only a piece of that."""
    rows, columns, steps = (known(axis.size) // n for axis, n in zip(product.axes, (16, 16, 2 * left.run)))
    down, across, step, side = Var("down", rows), Var("across", columns), Var("step", steps), Var("side", 2)
    a = scratch(f"{left.buffer.name}.fragment", "uint32", [4 * rows], "local")
    b = scratch(f"{right.buffer.name}.fragment", "uint32", [4 * columns], "local")

    def fetch(operand: _SharedTile, tile: Var, into: Sequence[Expr], own: Index, deep: Index) -> Block:
        """Four matrices of 8 rows. Each eighth of the warp names one, by which half of each axis it is in."""
        own, deep = tile * 16 + own * 8, (2 * step + deep) * operand.run
        row = operand.at(own, deep + lane % 8) if operand.transposed else operand.at(own + lane % 8, deep)
        shape = "m8n8.x4.trans" if operand.transposed else "m8n8.x4"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {_registers(0, 4)}, [%4];"
        return nested([tile], (Instruction(text, tuple(into), (row,)),))

    lefts, rights = ([access(x, [4 * tile + n]) for n in range(4)] for x, tile in ((a, down), (b, across)))
    column = [access(b, [4 * across + 2 * side + n]) for n in range(2)]
    sums = _accumulators(product, ((down * columns + across) * 2 + side) * 4, 4)
    pieces = [(sums, lefts, column)]
    if not whole_steps and sums[0].dtype == "float32":
        pieces = [(sums, lefts[2 * k : 2 * k + 2], [column[k]]) for k in range(2)]
    elif not whole_steps:  # for bytes, of 8 rows too
        pieces = [
            (sums[2 * m : 2 * m + 2], [lefts[2 * k + m]], [column[k]]) for k in range(2) for m in range(2)
        ]
    body = fetch(left, down, lefts, lane // 8 % 2, lane // 16)
    body += fetch(right, across, rights, lane // 16, lane // 8 % 2)
    for c, x, y in pieces:
        groups = (0, len(c)), (len(c), len(x)), (len(c) + len(x), len(y)), (0, len(c))
        operands = ", ".join(_registers(*group) for group in groups)
        shape, wide = f"m{4 * len(c)}n8k{left.run * len(y)}", "f32" if c[0].dtype == "float32" else "s32"
        text = f"mma.sync.aligned.{shape}.row.col.{wide}.{_types(product)}.{wide} {operands};"
        body += nested([down, across, side], (Instruction(text, c, (*x, *y), True),))
    return nested([step], allocating([b, a], body))


def _by_descriptors(product: MatrixProduct, left: _SharedTile, right: _SharedTile) -> Block:
    rows, columns, depth = (known(axis.size) for axis in product.axes)
    down, step, held = Var("down", rows // 64), Var("step", depth // 16), columns // 2
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, 1, 0; wgmma.mma_async.sync.aligned.m64n{columns}k16.f32."
        f"{_types(product)} {_registers(0, held)}, %{held}, %{held + 1}, p, 1, 1, "
        f"{left.transposed:d}, {right.transposed:d}; }}"
    )
    tiles = _descriptor(left, down * 64, step * 16, 64), _descriptor(right, 0, step * 16, columns)
    issue = (
        Instruction("wgmma.fence.sync.aligned;"),
        *nested([step, down], (Instruction(text, _accumulators(product, down * held, held), tiles, True),)),
        Instruction("wgmma.commit_group.sync.aligned;"),
    )
    return issue if product.lag else (*issue, *wait_for_products(product))


def _descriptor(operand: _SharedTile, own: Size, depth: Size, count: int) -> Expr:
    """Where `count` x 16 elements are. The device takes them as rows of a swizzle's length, in eights."""
    width, first = operand.buffer.swizzle // 2, operand.at(own, depth)
    leading = operand.stride(width, 0) if operand.transposed and count > width > 0 else 16

    def expected(i: int, k: int) -> int:
        if operand.transposed:
            return (k * width + i % width) * 2 + i // width * leading
        return (i * width + k) * 2

    start = [first.indices[0].offset, *(n for atom, n in first.indices[0].terms.items() if atom.range[1])]
    if (
        not width
        or any(operand.stride(i, k) != expected(i, k) for i in (1, 8, count - 1) for k in (0, 1, 15))
        or any(n % (8 * width) >= (1 if operand.transposed else width) for n in start)
        or leading % 16
    ):
        refuse(
            f"wgmma needs {operand.buffer.name!r} swizzled, with its contiguous axis in blocks as long as "
            "the swizzle, and with its other axis just outside those. Use set_layout and swizzle."
        )
    fields = _SWIZZLE_CODES[2 * width] << 62 | width << 32 | leading // 16 << 16
    # In units of 16 bytes. The distance from the first tile is a constant once the loops are unrolled.
    origin = operand.at(0, 0)
    address = op("shr", address_of(origin), const(4, "uint32"))
    distance = (first.indices[0] - origin.indices[0]) // 8
    low = op("add", op("add", address, cast(distance, "uint32")), const(fields % 2**32, "uint32"))
    return op("or", const(fields >> 32 << 32, "uint64"), cast(low, "uint64"))


def with_fences(block: Block) -> Block:
    """A barrier alone does not show the threads' writes to a tensor core that reads asynchronously."""

    def fenced(statement: Statement) -> Block:
        fence = Instruction("fence.proxy.async.shared::cta;")
        return (fence, statement) if isinstance(statement, Barrier) else (statement,)

    products = [x.instruction for x in statements(block) if isinstance(x, MatrixProduct)]
    needed = any(MATRIX_INSTRUCTIONS[name].asynchronous for name in products)
    return map_statements(block, fenced) if needed else block


def as_dependent_launch(block: Block, constants: Container[Array]) -> Block:
    """Programmatic dependent launch: wait for the last launch as late as possible, then start the next."""
    for position, statement in enumerate(block):
        if any(buffer not in constants for buffer in buffers_in((statement,), "global")):
            if isinstance(statement, CooperativeStage | Allocate) or (
                isinstance(statement, For) and statement.thread
            ):
                inner = replace(statement, body=as_dependent_launch(statement.body, constants))
                return (*block[:position], inner, *block[position + 1 :])
            steps = Instruction("griddepcontrol.wait;"), Instruction("griddepcontrol.launch_dependents;")
            return (*block[:position], *steps, *block[position:])
    return block
