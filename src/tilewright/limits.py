"""The most that a model or a file may ask for. `docs/limits.md` says what happens past each."""

GRAPH_DEPTH = 30  # protobuf itself cannot read a file with many more
LOOP_DEPTH = 8  # a body is converted again whenever a carried size varies, so cost doubles with each
CALL_DEPTH = 64
NODES = 1_000_000
RANK = 24  # NumPy has 64 axes, and the interpreter needs those of a result and of its reduction
LIST_LENGTH = 2**16
FOLDED_ELEMENTS = 2**26
SPARSE_ELEMENTS = 2**30
TENSOR_BYTES = 2**40
RECORD_BYTES = 2**20
