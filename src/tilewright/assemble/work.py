"""What each step is and how much it must compute and move, for a profile."""

from tilewright.assemble.steps import Step
from tilewright.codegen import CpuCode
from tilewright.ir.expr import itemsize
from tilewright.ir.index import Size, Var, index, minimum, product, size
from tilewright.ir.stage import Kernel, Stage, Tensor, factors
from tilewright.runtime.program import KernelSpec


def spec_of(step: Step) -> KernelSpec:
    group, code = step.group, step.kernel.code
    instructions = code.code.instructions if isinstance(code, CpuCode) else ()
    sums = [factors(stage)[0].dtype for stage in step.kernel.schedule.plan.kernel.stages if factors(stage)]
    main = group.anchor or group.nodes[0]
    shapes = ["x".join(map(str, value.shape)) or "1" for value in (*main.inputs[:2], group.output)]
    return KernelSpec(
        name=group.output.name,
        operators=tuple(node.op.__name__ for node in group.nodes),
        shapes=f"{', '.join(shapes[:-1])} -> {shapes[-1]}",
        arithmetic=min(instructions, default=sums[0] if sums else ""),
    )


def work_of(step: Step) -> tuple[Size, Size, Size]:
    """The multiplications and additions in its sums of products, the bytes of weights, and other bytes."""
    kernel = step.kernel.schedule.plan.kernel
    products = [product(axis.size for axis in _axes(stage)) for stage in kernel.stages if factors(stage)]
    weights = [_bytes_read(kernel, x) for x in kernel.inputs if x in kernel.constants]
    others = [_bytes_read(kernel, x) for x in kernel.inputs if x not in kernel.constants]
    others += [product([*y.shape, itemsize(y.dtype)]) for y in kernel.outputs]
    operations, *nbytes = (size(sum(map(index, parts), index(0))) for parts in (products, weights, others))
    return step.in_graph(operations * 2), step.in_graph(nbytes[0]), step.in_graph(nbytes[1])


def _bytes_read(kernel: Kernel, tensor: Tensor) -> Size:
    """A gather or a strided read touches only part of its tensor."""
    reads = [
        product(axis.size for axis in _axes(stage) if axis in read.free)
        for stage in kernel.stages
        for read in stage.loads
        if read.array is tensor
    ]
    return size(minimum(product(tensor.shape), sum(map(index, reads), index(0))) * itemsize(tensor.dtype))


def _axes(stage: Stage) -> tuple[Var, ...]:
    return *stage.axes, *stage.reduce_axes
