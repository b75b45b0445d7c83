"""`tvm.topi`: TVM's signatures and defaults over `tw.ops`."""

from tilewright.compat.tvm.gaps import lacking, module_of
from tilewright.compat.tvm.tensor import Tensor
from tilewright.compat.tvm.topi import generic, image, nn, pointwise, results, testing, transform
from tilewright.compat.tvm.topi.pointwise import cast, clip, elemwise_sum
from tilewright.compat.tvm.topi.reduction import all, any, argmax, argmin, max, min, prod, sum
from tilewright.compat.tvm.topi.transform import *  # noqa: F403

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cast",
    "clip",
    "elemwise_sum",
    "image",
    "matmul",
    "max",
    "min",
    "nn",
    "prod",
    "sum",
    "testing",
]
__all__ += [*transform.__all__, *pointwise.OPERATORS]


def matmul(a: Tensor, b: Tensor, transp_a: bool = False, transp_b: bool = False) -> Tensor:
    product = nn.matmul(a, b, transpose_a=transp_a, transpose_b=transp_b)
    return results.result(product.native, "T_matmul", tag="matmul")


globals().update(pointwise.OPERATORS)
utils = module_of("topi.utils", get_const_int=results.get_const_int, get_const_tuple=results.get_const_tuple)
x86 = arm_cpu = cuda = gpu = rocm = generic
__getattr__ = lacking(__name__, "tw.ops has more operators, and te.compute can express the rest.")
