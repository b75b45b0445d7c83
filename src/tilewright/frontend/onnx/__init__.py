"""The ONNX front end: a file or a ModelProto in, a `Graph` out.

`open_onnx` loads and checks a file, `describe_model` says what is in it, and `import_model` converts
it by the rules of its own opset. Whatever is not implemented exactly is an UnsupportedError.
"""

from tilewright.frontend.onnx.description import ModelDescription, describe_model
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.reading import open_onnx, read_model

__all__ = ["ModelDescription", "describe_model", "import_model", "open_onnx", "read_model"]
