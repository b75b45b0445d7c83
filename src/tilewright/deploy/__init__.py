"""A compiled model as a library that needs no Python.

In: a model or a kernel. Out: a folder with libraries, weights, headers, and packages for CMake and Swift.
`native/` is the C runtime, and `package/` holds what users get, with `tw` in place of the model's name.
"""
