"""The files around an ONNX language model, as ONNX Runtime GenAI's builder and optimum write them."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend import LANGUAGE_CONFIGS
from tilewright.frontend.hub import SCHEME, HubFile
from tilewright.frontend.language import Language
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START, SourceFile

_BESIDE = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MODELS = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")


class LanguageFolder:
    """From a folder or an hf:// address, or from a .onnx file in either or in a folder below."""

    def __init__(self, source: str) -> None:
        self._source, self._texts, self.files = source, dict[str, str](), tuple[SourceFile, ...]()
        self._is_remote, names_model = source.startswith(SCHEME), source.lower().endswith(".onnx")
        for folder in self._folders(names_model):
            self._folder = folder
            if any(map(self._read, LANGUAGE_CONFIGS)):
                break
        else:
            raise ModelError(
                f"there is no {' or '.join(LANGUAGE_CONFIGS)} with {source!r}. "
                f"Name a language model's whole folder, or a .gguf file.{self._models_here()}"
            )
        for name in _BESIDE:
            self._read(name)
        config, genai = self._json("config.json"), _part(self._json("genai_config.json"), "model")
        self._settings = {**_part(config, "text_config"), **config, **genai, **_part(genai, "decoder")}
        if config.get("is_encoder_decoder") or "encoder" in genai:
            raise UnsupportedError(
                f"{source!r} has an encoder, and only a decoder alone opens as a language model. "
                "Give tw.compile each .onnx file."
            )
        self.model = source if names_model else self._find_model()
        self.digest = hashlib.sha256(json.dumps(self._texts).encode()).hexdigest()

    def setting(self, *names: str) -> int:
        """The first that is there."""
        for value in map(self._settings.get, names):
            if type(value) is int and value > 0:
                return value
        wanted = " or ".join(map(repr, names[:2]))
        raise ModelError(f"the configuration of {self._source!r} has no whole number for {wanted}. Add one.")

    def language(self) -> Language:
        context = self.setting("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
        config, tokenizer = self._json("tokenizer_config.json"), self._texts.get("tokenizer.json", "")
        template = self._texts.get("chat_template.jinja") or config.get("chat_template") or ""
        if isinstance(template, list):
            template = next(
                (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"),
                "",
            )
        template = template if isinstance(template, str) else ""
        spelt = {key: x.get("content") if isinstance(x, dict) else x for key, x in config.items()}
        named = {key: x for key, x in spelt.items() if key.endswith("_token") and isinstance(x, str)}
        ends = [x.get("eos_token_id") for x in (self._settings, self._json("generation_config.json"))]
        stops = {n for end in ends for n in (end if isinstance(end, list) else [end]) if type(n) is int}
        why = "" if tokenizer else "its folder has no tokenizer.json. Copy that in from the original model."
        return Language(context, tokenizer, why, template, named, sorted(stops))

    def _folders(self, names_model: bool) -> Iterator[str]:
        if not self._is_remote:
            path = Path(os.path.abspath(self._source))
            if not path.exists():
                hint = (
                    ""
                    if path.suffix in (".onnx", ".gguf")
                    else " One on the hub is named as hf://owner/repo."
                )
                raise ModelError(f"the model {self._source!r} does not exist.{hint}")
            if not (names_model or path.is_dir()):
                raise ModelError(
                    f"{self._source!r} is no GGUF, ONNX or .tw file. Name one, or a model's folder."
                )
            yield from map(str, path.parents[:2] if names_model else [path])
            return
        inside = PurePosixPath(self._source.removeprefix(SCHEME))
        for folder in inside.parents[:2] if names_model else [inside]:
            if len(folder.parts) > 1:
                yield f"{SCHEME}{folder}"

    def _find_model(self) -> str:
        for name in [self._settings["filename"]] if "filename" in self._settings else _MODELS:
            if os.path.isabs(name := str(name)) or ".." in PurePosixPath(name).parts:
                raise ModelError(
                    f"the model {name!r} is outside {self._source!r}, so it is not read. Copy it in."
                )
            if self._local(name):
                return f"{self._folder}/{name}"
        raise ModelError(
            f"{self._source!r} has no {self._settings.get('filename', _MODELS[0])}. Name its .onnx file or, "
            f"if it has none, get the model as GGUF or export it to ONNX.{self._models_here()}"
        )

    def _models_here(self) -> str:
        found = [
            x for pattern in ("*.gguf", "*.onnx", "onnx/*.onnx") for x in Path(self._source).glob(pattern)
        ]
        names = sorted(repr(str(path.relative_to(self._source))) for path in found)
        return f" It holds {', '.join(names)}." if names else ""

    def _local(self, name: str) -> Path | None:
        if self._is_remote:
            return HubFile.at(f"{self._folder}/{name}").download_if_there()
        return path if (path := Path(self._folder, name)).is_file() else None

    def _read(self, name: str) -> bool:
        if (path := self._local(name)) is None:
            return False
        self.files += (SourceFile.at(path),)
        try:
            self._texts[name] = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {str(path)!r} as UTF-8 text: {error}. Save it as UTF-8.") from None
        if self._texts[name].startswith(LFS_START.decode()):
            raise ModelError(f"{str(path)!r} is {LFS_EXPLANATION}")
        return True

    def _json(self, name: str) -> dict[str, Any]:
        try:
            if isinstance(found := json.loads(self._texts.get(name, "{}"), parse_float=_number), dict):
                return found
            raise ValueError("it holds no object")
        except ValueError as error:
            raise ModelError(
                f"the {name} of {self._source!r} is not valid: {error}. Mend it, or export again."
            ) from None


def _part(config: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := config.get(key), dict) else {}


def _number(text: str) -> float:
    """JSON has one type of number, so 2.0 is 2."""
    return int(value) if (value := float(text)).is_integer() else value
