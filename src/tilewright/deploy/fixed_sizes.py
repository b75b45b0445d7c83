"""A kernel at one value of each symbolic size, for an export that cannot leave them open."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.codegen import KernelCode
from tilewright.driver import Shapes
from tilewright.errors import InputError, OpenInputsError
from tilewright.ir.index import Var, symbols
from tilewright.ir.stage import Kernel
from tilewright.kernels.arguments import check_not_negative, find_sizes, shape_of
from tilewright.runtime import Program, TensorSpec
from tilewright.runtime.feeds import unknown_name
from tilewright.runtime.gpu import GpuProgram
from tilewright.schedule import Plan


def fixed_sizes(kernel: Kernel, shapes: Shapes | None, reason: str) -> dict[Var, int]:
    """`shapes` may name outputs too, since a size can appear in those alone."""
    named, given = {tensor.name: tensor for tensor in (*kernel.outputs, *kernel.inputs)}, {}
    for name, shape in (shapes or {}).items():
        if name not in named:
            raise unknown_name("tensor", name, named, owner="kernel")
        whole = [n for n in shape if isinstance(n, int)] if isinstance(shape, list | tuple) else None
        if whole is None or len(whole) != len(shape):
            raise InputError(
                f"input_shapes maps tensors ({', '.join(named)}) to whole numbers, not {name!r} to {shape!r}."
            )
        given[named[name]] = whole
    settled = {var for tensor in given for var in symbols(*tensor.shape)}
    for var in (var for var in kernel.sizes if var not in settled):
        holders = [t.name for t in (*kernel.inputs, *kernel.outputs) if var in symbols(*t.shape)]
        raise OpenInputsError(f"{reason}, but {var.name!r} is open.", shapes=tuple(holders[:1]))
    sizes = find_sizes(kernel, given)
    check_not_negative(kernel, sizes)
    return sizes


def program_at(sizes: Mapping[Var, int], plan: Plan, code: KernelCode) -> Program | GpuProgram:
    """With the tensors' own names and shapes."""
    inputs, outputs = (
        tuple(TensorSpec(plan.names[t], shape_of(t, sizes), t.dtype) for t in tensors)
        for tensors in (plan.kernel.inputs, plan.kernel.outputs)
    )
    return replace(code.program(sizes), inputs=inputs, outputs=outputs)
