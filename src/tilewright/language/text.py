"""Text to tokens and back, by a model's own tokenizer and chat template."""

import codecs
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from tilewright.errors import Error, InputError, ModelError, install_command
from tilewright.frontend.language import Language

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# A special token that a user typed gets this noncharacter inside it, and so is not recognised. The tokenizer
# then drops it, and takes the rest as ordinary text.
_BREAK = "\ufdd0"
_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Text:
    def __init__(self, language: Language) -> None:
        try:
            import tokenizers
        except ImportError:
            raise Error(f"text needs the tokenizers package: {install_command('llm')}") from None
        if not language.tokenizer:
            raise ModelError(f"this model takes only tokens, not text: {language.why_no_tokenizer}")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(language.tokenizer)
        except Exception as error:  # it has no class of its own
            raise ModelError(f"the model's tokenizer is damaged: {error}. Download it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        special = [token for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        for token in (token for token in special if token.normalized):
            kept = {name: getattr(token, name) for name in ("content", "single_word", "lstrip", "rstrip")}
            tokenizer.add_special_tokens([tokenizers.AddedToken(**kept, normalized=False, special=True)])
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Replace(_BREAK, ""), *own]
        )
        self._tokenizer, self._language, self._new_stream = (
            tokenizer,
            language,
            tokenizers.decoders.DecodeStream,
        )
        starts = [
            f"{re.escape(x.content[0])}(?={re.escape(x.content[1:])})" for x in special if x.content[1:]
        ]
        self._special = re.compile("|".join(starts) or "(?!)")

    def encode(self, text: str, special: bool = False, whole: bool = True) -> list[int]:
        """With `special`, such tokens are recognised. A `whole` text gets any BOS that the model wants."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = ascii(text[max(error.start - 8, 0) : error.end])
            raise InputError(
                f"the text is not valid Unicode at {near}. Read it in its own encoding."
            ) from None
        found: list[int] = self._tokenizer.encode(
            text if special else self._escaped(text), add_special_tokens=whole
        ).ids
        return found[1:] if special and whole and self._starts_twice(found) else found

    def encode_chat(self, messages: Messages) -> list[int]:
        """Up to the start of the assistant's answer."""
        messages = [_plain(message) for message in messages]
        if not self._language.chat_template:
            raise InputError("this model has no chat template, so it takes text to continue, not messages.")
        try:
            given = {**self._language.named_tokens, "messages": self._escaped(messages)}
            text = self._template.render(given, add_generation_prompt=True)
        except Error:
            raise
        except Exception as error:  # a template can cause any
            raise ModelError(f"the model's chat template failed: {error}. Give text with raw=True.") from None
        return self.encode(text, special=True, whole=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def pieces(self, tokens: Iterable[int], continues: bool) -> Iterator[str]:
        """The text as it comes, in whole characters. A first space stays if it `continues` other text.

        Tokens for single bytes are decoded here, since the tokenizer spoils a whole run for one bad byte.
        """
        stream, utf8 = (
            self._new_stream(skip_special_tokens=True),
            codecs.getincrementaldecoder("utf-8")("replace"),
        )
        has_bytes, is_new = getattr(self._tokenizer.model, "byte_fallback", False), True
        for token in tokens:
            byte = has_bytes and _BYTE.fullmatch(self._tokenizer.id_to_token(token) or "")
            if is_new and (continues or byte):
                for letter in self.encode("a", whole=False):
                    stream.step(self._tokenizer, letter)
            if byte:
                piece = utf8.decode(bytes.fromhex(byte[1]))
            else:
                piece = utf8.decode(b"", final=True) + (stream.step(self._tokenizer, token) or "")
            is_new = False
            if piece:
                yield piece

    def _starts_twice(self, tokens: Sequence[int]) -> bool:
        start = self._tokenizer.encode("").ids[:1]
        return bool(start) and tokens[:2] == start * 2

    def _escaped(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._special.sub(rf"\g<0>{_BREAK}", data)
        if isinstance(data, Mapping):
            return {self._escaped(key): self._escaped(value) for key, value in data.items()}
        return [self._escaped(item) for item in data] if isinstance(data, list | tuple) else data

    @cached_property
    def _template(self) -> Any:
        """With the settings and the helpers that templates are written for."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        # These two tags only mark the assistant's words, for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", self._language.chat_template)
        return sandbox.from_string(source)


def _plain(message: object) -> Mapping[str, Any]:
    """With its parts of text joined."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise InputError(f"a message is like {{'role': 'user', 'content': 'Hello'}}, not {message!r}.")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in content
    ):
        return {**message, "content": "".join(part["text"] for part in content)}
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise InputError(f"a message's content must be text, not {content!r}.")
    return message


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of the `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        sure = next((at for at in range(len(held)) if any(x.startswith(held[at:]) for x in stops)), len(held))
        if sure:
            yield held[:sure]
            held = held[sure:]
    if held:
        yield held
