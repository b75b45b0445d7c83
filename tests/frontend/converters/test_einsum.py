import numpy as np
import pytest
from dynamic_shapes import check_dynamic_node
from onnx_builder import check_node, one_node, randn

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.onnx import import_model


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 4), (2, 3, 7, 4)]),
        ("bqc, bchw -> bqhw", [(1, 5, 4), (1, 4, 3, 2)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("iji->j", [(3, 2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("i...,j->j...i", [(2, 3, 4), (5,)]),
        ("ab,cd,bc,d->", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_equations_agree_with_numpy(equation, shapes):
    operands = [randn(*shape) for shape in shapes]
    check_node("Einsum", *operands, equation=equation, expected=np.einsum(equation, *operands))


def test_integers_are_exact():
    a = np.int64([[2**40 + 1, 3], [5, -7]])
    check_node("Einsum", a, a % 1000, equation="ij,kj", expected=a @ (a % 1000).T)


def test_a_contraction_is_a_matrix_product():
    model, _ = one_node("Einsum", randn(2, 3, 4, 5), randn(4, 5, 6), equation="bqhd,hdo->bqo")
    assert {node.op for node in import_model(model).nodes} == {ops.reshape, ops.matmul}


def test_sizes_may_be_open():
    dims = [["b", "s", 2, 4], ["b", "t", 2, 4]]
    check_dynamic_node("Einsum", dims, {"b": (1, 3), "s": (5, 1), "t": (2, 9)}, equation="bshd,bthd->bhst")


@pytest.mark.parametrize("equation", ["ijk,jk", "ij", "ij,jk->ii", "ij,jk->z", "i1,jk", "ij,ik", "..i,jk"])
def test_a_bad_equation_is_an_error(equation):
    with pytest.raises(ModelError):
        import_model(one_node("Einsum", randn(2, 3), randn(3, 4), equation=equation)[0])
