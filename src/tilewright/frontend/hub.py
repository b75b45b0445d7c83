"""Files on the Hugging Face hub, named as hf://owner/repo/folder/file.onnx."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tilewright.activity import announce
from tilewright.errors import InputError, ModelError

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.*?[^/])(?:(?<=\.onnx)@(.+))?")


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    name: str

    @staticmethod
    def at(address: str) -> "HubFile":
        if not (match := _ADDRESS.fullmatch(address)) or (match[2] and match[4]):
            raise InputError(
                f"{address!r} does not name a file. Write hf://owner/repo/file.onnx, "
                "or hf://owner/repo@revision/folder/file.onnx."
            )
        return HubFile(match[1], unquote(match[2] or match[4] or "") or None, match[3])

    def beside(self, location: str) -> "HubFile":
        name = posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location))
        return HubFile(self.repository, self.revision, name)

    def download(self) -> Path:
        """The file in the hub's own cache."""
        try:
            import huggingface_hub
        except ImportError:
            raise ModelError(
                f"reading {SCHEME} needs huggingface_hub: pip install 'tilewright[hub]'"
            ) from None
        announce("fetching", f" {self.name!r} of {self.repository}, from the hub or its cache", silent=True)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # its errors, and those of its HTTP client, have no common base
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(f"cannot download {self.name!r} from {self.repository}: {reason}") from error
