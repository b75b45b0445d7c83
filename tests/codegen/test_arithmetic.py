"""Every scalar operation on the CPU, against the interpreter."""

import numpy as np
import pytest
from codegen.elementwise import both_ways
from codegen.operations import assert_identical, edge_values, exact_operations, pairs, with_constants
from host_targets import TARGETS

from tilewright import te
from tilewright.ir.expr import DTYPES
from tilewright.target import parse_target

FORMS = [(target, lanes) for target in TARGETS for lanes in (0, 16)]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "lanes"), FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_operations_match_the_interpreter(dtype, target, lanes):
    operations = exact_operations(dtype)
    assert_identical(operations, *both_ways(operations.values(), pairs(dtype), lanes, parse_target(target)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_operand_acts_like_one_from_memory(dtype):
    operations = with_constants(dtype)
    assert_identical(operations, *both_ways(operations.values(), [edge_values(dtype)], 0))


@pytest.mark.parametrize("lanes", [0, 16])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_library_functions_match_the_interpreter(dtype, lanes):
    unary = [te.sin, te.cos, *([te.exp, te.log, te.tanh, te.erf] if dtype == "float64" else [])]
    formulas = [te.power, *(lambda a, _, f=f: f(a) for f in unary)]
    for ours, theirs in zip(*both_ways(formulas, pairs(dtype), lanes)):
        np.testing.assert_allclose(ours, theirs, rtol=4 * np.finfo(dtype).eps)
