"""Why a kernel's result is stored, and is not computed inside the kernels that read it."""

from enum import Enum


class Refusal(Enum):
    RESULT = "It is an output, or the host reads it between kernels."
    MAIN_READER = "A convolution, matmul, pool or reduction reads it, and those take stored inputs."
    TAKEN = "Its reader has joined another kernel, which finishes later."
    UNALIGNED = "Its reader does not go element by element: it may be a norm, a join or a transpose."
    SHARED = "Several kernels read it, and each would compute it again."
    REDUCTION = "It or its reader has a reduction, and they do not work on the same rows."
    BROADCAST = "Its reader is larger, and would compute each element many times."
    PROCEDURE = "It or its reader sorts, scans or scatters, which takes a kernel of its own."
    LAYOUT = "It is a copy that changes the layout."
    BYTES = "It is stored as bytes, which its readers dequantise."
    NODES = "The kernel would have too many operators."
    INPUTS = "The kernel would have more inputs than the device allows."
