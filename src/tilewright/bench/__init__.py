"""Race a model against the other runtimes that are installed, and check that their answers agree.

In: an ONNX file, a device and the options of compiling. Out: times from paired rounds, and differences.
"""
