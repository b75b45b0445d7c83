"""The model as a graph of operators, and the passes that turn it into kernels.

In: a Graph from a front end. Out: fusion groups, with a layout for each value that is stored.
`graph` is the data, and does constant folding as it is built. `sizes` and `symbolic` handle dynamic shapes.
`passes` lists the passes of each kind of device, in their order.
"""
