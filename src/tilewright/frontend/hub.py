"""Files on the Hugging Face hub, and in its cache."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from tilewright.activity import announce
from tilewright.errors import InputError, ModelError, install_command

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.*?[^/])(?:(?:(?<=\.onnx)|(?<=\.gguf))@(.+))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHARED_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}")


@dataclass(frozen=True)
class HubFile:
    """A file on the Hugging Face hub, named as hf://owner/repo/folder/file.onnx."""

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

    def at_commit_of(self, downloaded: Path) -> "HubFile":
        """A branch may move between two downloads, and the weights would then be another model's."""
        snapshot = _snapshot(downloaded)
        return replace(self, revision=snapshot.name) if snapshot else self

    def download_if_there(self) -> Path | None:
        try:
            return self.download()
        except ModelError as error:
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            if isinstance(error.__cause__, FileNotFoundError):  # offline, and not in the cache
                return None
            raise

    def download(self) -> Path:
        """The file in the hub's own cache."""
        try:
            import huggingface_hub
        except ImportError:
            raise ModelError(f"reading {SCHEME} needs huggingface_hub: {install_command('hub')}") from None
        announce("fetching", f" {self.name!r} of {self.repository}, from the hub or its cache", silent=True)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # its errors, and those of its HTTP client, have no common base
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(f"cannot download {self.name!r} from {self.repository}: {reason}") from error


def local_path(path: str) -> str:
    """A file on the hub is downloaded, and any other is where it is."""
    return os.fspath(HubFile.at(path).download()) if path.startswith(SCHEME) else path


def is_cached_beside(model: Path, data: Path) -> bool:
    """Whether the model is in a snapshot of the hub's cache, and `data` leads to one of that cache's blobs.

    A snapshot's files link to their repository's blobs, and each of those may link on to a shared store.
    """
    if not (snapshot := _snapshot(model.parent.resolve() / model.name)):
        return False
    repository, blob = snapshot.parent.parent, data.resolve()
    if blob.parent == repository / "blobs":
        return True
    cache = repository.parent
    return blob.is_relative_to(cache) and bool(_SHARED_BLOB.fullmatch(blob.relative_to(cache).as_posix()))


def _snapshot(file: Path) -> Path | None:
    """The folder CACHE/REPOSITORY/snapshots/COMMIT that holds it."""
    return next((x for x in file.parents if x.parent.name == "snapshots" and _COMMIT.fullmatch(x.name)), None)
