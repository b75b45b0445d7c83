"""`tvm.transform`: the context that scripts put around a build."""

from contextlib import AbstractContextManager

from tilewright.compat.tvm.gaps import lacking, warn_unused


class PassContext(AbstractContextManager["PassContext"]):
    """There is one pipeline, which always optimises fully."""

    def __init__(self, opt_level: int = 2, **options: object) -> None:
        asked = {name: value or None for name, value in options.items()}
        asked["opt_level"] = opt_level if opt_level < 2 else None
        warn_unused("PassContext", asked, "Tilewright's passes are fixed, and it always optimises.")

    def __exit__(self, *_: object) -> None:
        pass


__getattr__ = lacking(__name__, "Tilewright's passes are fixed. Change the loops with a schedule.")
