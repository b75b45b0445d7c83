"""The PyTorch front end: a graph of ATen operators in, a `Graph` out.

`capture.py` copies PyTorch's graph into the plain data of `aten.py`, once PyTorch has decomposed the
operators that we lack, by `decompositions.py`. `model.py` converts that by the tables in `elementwise.py`,
`movement.py` and `layers.py`, most of whose rows share an ONNX operator's converter.
Converting needs no PyTorch.
"""
