"""Rank sentences by their nearness in meaning to the first: python embed.py [QUERY SENTENCE ...]"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()  # to the longest sentence
model = tw.compile(f"hf://{REPOSITORY}/onnx/model.onnx")  # once, for any number and length of sentences


def embed(sentences):
    """A unit vector for each sentence: the mean over its tokens."""
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (model.run(feeds)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


query, *sentences = sys.argv[1:] or [
    "How do I make my program faster?",
    "The soup needs more salt.",
    "A profiler shows where your code spends its time.",
    "The train to the coast leaves at nine.",
]
vectors = embed([query, *sentences])
print(query)
for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences), reverse=True):
    print(f"{similarity:6.3f}  {sentence}")
