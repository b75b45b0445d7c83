"""The target `c`: a model or a kernel as C99 source for any tool chain, with static memory and one thread.

In: what `export` is given. Out: the files of a folder. No compiler is needed.
"""

from tilewright.deploy.portable.files import portable_files
from tilewright.deploy.portable.program import is_portable

__all__ = ["is_portable", "portable_files"]
