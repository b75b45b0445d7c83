"""What a clone holds in place of a large file, if it was made without Git LFS."""

START = b"version https://git-lfs"
EXPLANATION = "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
