"""What each call is and how much it must compute and move, for a profile."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from tilewright.graph.graph import Value
from tilewright.graph.group import FusionGroup
from tilewright.ir.expr import Op, itemsize
from tilewright.ir.index import Index, Size, Var, index, minimum, product, size, typical
from tilewright.ir.node import Expr
from tilewright.ir.printer import format_shape
from tilewright.ir.stage import Kernel, Stage, Tensor
from tilewright.link.calls import CompiledKernel, KernelCall
from tilewright.runtime.program import KernelSpec

_counts: WeakKeyDictionary[CompiledKernel, tuple[Size, ...]] = WeakKeyDictionary()


def spec_of(call: KernelCall) -> KernelSpec:
    group, instructions = call.group, call.kernel.code.instructions
    sums = [term.dtype for term, _ in _sums_of_products(call.kernel.schedule.plan.kernel)]
    operands = [_original(group, value) for value in operands_of(group)]
    shapes = [format_shape(value.shape) or "1" for value in (*operands, group.output)]
    return KernelSpec(
        name=group.output.name,
        operators=tuple(node.op.__name__ for node in group.nodes),
        shapes=f"{', '.join(shapes[:-1])} -> {shapes[-1]}",
        arithmetic=min(instructions, default=sums[0] if sums else ""),
    )


def operands_of(group: FusionGroup) -> tuple[Value, ...]:
    """What a kernel's label gives the shapes of: its main computation's inputs, or else its largest."""
    if group.anchor:
        return group.anchor.inputs[:2]
    largest = sorted(group.inputs, key=lambda value: -typical(size(product(value.shape))))[:2]
    return tuple(value for value in group.inputs if value in largest)


def op_counts(call: KernelCall) -> tuple[Size, Size, Size]:
    """The multiplications and additions in its sums of products, the bytes of weights, and other bytes."""
    if call.kernel not in _counts:
        _counts[call.kernel] = _count(call.kernel.schedule.plan.kernel)
    operations, weights, others = map(call.in_graph, _counts[call.kernel])
    return operations, weights, others


def _count(kernel: Kernel) -> tuple[Size, ...]:
    products = [count for _, count in _sums_of_products(kernel)]
    weights = [_bytes_read(kernel, x) for x in kernel.inputs if x in kernel.constants]
    others = [_bytes_read(kernel, x) for x in kernel.inputs if x not in kernel.constants]
    others += [product([*y.shape, itemsize(y.dtype)]) for y in kernel.outputs]
    operations, *nbytes = (size(sum(map(index, parts), index(0))) for parts in (products, weights, others))
    return operations * 2, *nbytes


def _original(group: FusionGroup, value: Value) -> Value:
    """Weights as the model has them, before any algorithm transformed them."""
    while value in group.derived:
        value = group.derived[value].inputs[0]
    return value


def _sums_of_products(kernel: Kernel) -> Iterator[tuple[Expr, Size]]:
    """The term of each, and how many products it makes in all."""
    for stage in _usual_stages(kernel):
        if stage.reduction and stage.reduction.reducer.is_sum:
            (term,) = stage.reduction.terms
            if (count := _products(term, {axis: axis.size for axis in _axes(stage)})) != 0:
                yield term, count


def _products(term: Expr, extents: dict[Var, Size]) -> Size:
    match term:
        case Op(name="mul"):
            return product(extents.values())
        case Op(name="add", args=(a, b)):
            return size(index(_products(a, extents)) + _products(b, extents))
        case Op(name="select", args=(Op(name="lt", args=(Var() as axis, Index() as n)), a, _)) if not n.terms:
            return _products(a, extents | {axis: minimum(n, axis.size)})
    return 0


def _bytes_read(kernel: Kernel, tensor: Tensor) -> Size:
    """A gather or a strided read touches only part of its tensor."""
    reads = [
        product(axis.size for axis in _axes(stage) if axis in read.free)
        for stage in _usual_stages(kernel)
        for read in stage.loads
        if read.array is tensor
    ]
    return size(minimum(product(tensor.shape), sum(map(index, reads), index(0))) * itemsize(tensor.dtype))


def _usual_stages(kernel: Kernel) -> list[Stage]:
    return [stage for stage in kernel.stages if not stage.is_conditional]


def _axes(stage: Stage) -> tuple[Var, ...]:
    return *stage.axes, *stage.reduce_axes
