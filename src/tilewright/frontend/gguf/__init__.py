"""The GGUF front end: a llama.cpp model of the Llama or Qwen families in, a decoder's `Graph` out.

`reading` opens the file, `weights` repacks its tensors, `model` builds the layers, and `vocabulary` turns
its tokenizer into one for the `tokenizers` package.
"""

from tilewright.frontend.gguf.model import GgufModel

__all__ = ["GgufModel"]
