"""What to say when the packages for clusters are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.errors import Error, install_command


@contextmanager
def from_the_extra() -> Iterator[None]:
    """Goes around the imports of Dask and of `cryptography`."""
    try:
        yield
    except ImportError as error:
        raise Error(
            f"working with other machines needs more packages ({error}). "
            f"Install them with: {install_command('cluster')}"
        ) from error
