"""Language models as people use them: text in, a stream of text out.

`model` has the face and the sequences that own a cache, `text` the tokenizer and the chat template, and
`sampling` the choice of each token. The arithmetic is all in the compiled decoder.
"""

from tilewright.language.model import LanguageModel, TokenSequence

__all__ = ["LanguageModel", "TokenSequence"]
