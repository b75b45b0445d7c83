"""A GGUF file's vocabulary as a tokenizer.json, with its chat template and its special tokens."""

import json
from collections.abc import Sequence
from typing import Any

from tilewright.errors import Error, ModelError, UnsupportedError
from tilewright.frontend.gguf.reading import GgufFile
from tilewright.frontend.language import Language

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # kinds of token
_SPACE = "\u2581"
_TURN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}

# How text is cut into words before bytes are merged, by the name that a file gives the rule.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_LLAMA3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN,)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "smaug-bpe"), (_LLAMA3,)),
    "tekken": (_TEKKEN,),
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def language_of(file: GgufFile, context: int) -> Language:
    """A model whose tokenizer we lack can still be fed tokens."""
    tokens = file.field("tokenizer.ggml.tokens", list, [])
    numbers = {
        name: file.fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")
    }
    known = {name: n for name, n in numbers.items() if isinstance(n, int) and 0 <= n < len(tokens)}
    stops = {n for name, n in known.items() if name != "bos"}
    stops |= {n for n, token in enumerate(tokens) if token in _TURN_ENDS}
    try:
        tokenizer, why = json.dumps(_tokenizer(file, tokens, known), ensure_ascii=False), ""
    except Error as error:
        tokenizer, why = "", str(error)
    named = {f"{name}_token": tokens[n] for name, n in known.items()}
    return Language(
        context, tokenizer, why, file.field("tokenizer.chat_template", str, ""), named, sorted(stops)
    )


def _tokenizer(file: GgufFile, tokens: Sequence[str], known: dict[str, int]) -> dict[str, Any]:
    kind = file.field("tokenizer.ggml.model", str, "none")
    kinds = file.field("tokenizer.ggml.token_type", list, [_NORMAL] * len(tokens))
    if kind not in ("gpt2", "llama") or not tokens:
        raise UnsupportedError(f"its tokenizer is of the kind {kind!r}, and gpt2 and llama are supported.")
    if len(kinds) != len(tokens):
        raise ModelError("its tokens and their types differ in number.")
    rule = file.field("tokenizer.ggml.pre", str, "default")
    parts = _byte_pairs(file, rule) if kind == "gpt2" else _sentence_pieces(file, tokens, kinds)
    parts["model"] |= {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        {"id": n, "content": token, "special": own != _USER_DEFINED, **flags}
        for n, (token, own) in enumerate(zip(tokens, kinds))
        if own in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    starts = file.field("tokenizer.ggml.add_bos_token", bool, kind == "llama" or rule in _WHOLE_WORDS_FIRST)
    if starts and "bos" in known:
        pieces = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {"bos": {"id": "bos", "ids": [known["bos"]], "tokens": [tokens[known["bos"]]]}}
        parts["post_processor"] = {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": pieces,
            "special_tokens": special,
        }
    return parts


def _byte_pairs(file: GgufFile, rule: str) -> dict[str, Any]:
    if rule not in _SPLITS:
        raise UnsupportedError(
            f"it cuts text into words by the rule {rule!r}. These are supported: {', '.join(_SPLITS)}."
        )
    splits = [
        {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False}
        for x in _SPLITS[rule]
    ]
    return {
        "model": {
            "merges": file.field("tokenizer.ggml.merges", list),
            "ignore_merges": rule in _WHOLE_WORDS_FIRST,
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
    }


def _sentence_pieces(file: GgufFile, tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, Any]:
    """Any two pieces merge if their join is a piece, and the join with the best score goes first."""
    scores = file.field("tokenizer.ggml.scores", list, [0] * len(tokens))
    pieces = {token: score for token, score, own in zip(tokens, scores, kinds) if own == _NORMAL}
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(pieces, key=lambda token: -pieces[token])
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if file.field("tokenizer.ggml.add_space_prefix", bool, True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
