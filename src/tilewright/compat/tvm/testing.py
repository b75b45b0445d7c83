"""`tvm.testing`: the checks that scripts make of their results."""

import numpy as np
from numpy.typing import ArrayLike

from tilewright.compat.tvm.gaps import lacking, module_of
from tilewright.compat.tvm.nd import device


def assert_allclose(actual: ArrayLike, desired: ArrayLike, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol=rtol, atol=atol)


def device_enabled(target: object) -> bool:
    return device(target).exist


utils = module_of("testing.utils", install_request_hook=lambda depth: None)  # it acts only in TVM's own CI
__getattr__ = lacking(__name__, "Use pytest and numpy.testing.")
