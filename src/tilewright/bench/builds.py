"""Two copies of one build can differ in speed by a quarter, so only builds that differ are compared."""

from tilewright.runtime import Model, Program


def is_same_build(one: Model, other: Model) -> bool:
    """Whether two compilations of a model gave the same code, as when tuning kept every default."""
    a, b = one._program, other._program
    if isinstance(a, Program) or isinstance(b, Program):
        return isinstance(a, Program) and isinstance(b, Program) and a.objects == b.objects
    return (a.kernels, a.launches) == (b.kernels, b.launches)
