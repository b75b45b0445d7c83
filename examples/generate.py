"""Continue a text with DistilGPT2 and a key/value cache: python generate.py [PROMPT]"""

import sys

import numpy as np
import to_onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

REPOSITORY, MOST_TOKENS = "distilbert/distilgpt2", 20
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
model = tw.compile(to_onnx.gpt2(REPOSITORY))  # its shapes are dynamic, so it serves every step

tokens = tokenizer.encode(" ".join(sys.argv[1:]) or "The best way to learn a language is").ids
cache = {x.name: np.zeros(x.shape_with([0]), x.dtype) for x in model.inputs if x.name.startswith("past.")}
new = list(tokens)  # first the whole prompt, and then one token at a time
for _ in range(MOST_TOKENS):
    outputs = model.run({"tokens": np.array(new), **cache})
    cache = {name: outputs[name.replace("past.", "present.")] for name in cache}
    new = [int(outputs["logits"].argmax())]
    if new[0] == tokenizer.token_to_id("<|endoftext|>"):
        break
    tokens += new
print(tokenizer.decode(tokens))
