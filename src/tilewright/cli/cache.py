"""`tilewright cache`: show the cache of compiled models and kernels, or empty it."""

import argparse

from tilewright import cache
from tilewright.cli import flags
from tilewright.cli.printing import print_json
from tilewright.errors import InputError, plural, printable


def add_cache(commands: flags.Subcommands) -> None:
    parser = commands.add("cache", "show or clear the cache of compiled models and kernels", "clear", _cache)
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)"
    )
    flags.json_flag(parser)


def _cache(args: argparse.Namespace) -> None:
    try:
        folder = cache.root()
    except RuntimeError:
        raise InputError("there is no home folder, and so no cache. Set TILEWRIGHT_CACHE.") from None
    if args.action == "clear":
        cache.shrink_to(0)
    parts = {}
    for name in cache.PARTS:
        files = cache.files_in(name)
        parts[name] = {
            "count": sum(x.path.suffix != ".json" for x in files),
            "bytes": sum(x.nbytes for x in files),
        }
    if args.action == "clear" and any(part["bytes"] for part in parts.values()):
        raise InputError(f"cannot remove all that is cached in {str(folder)!r}. Check who owns it.")
    if args.json:
        print_json({"folder": str(folder), "limit": cache.most_bytes(), **parts})
        return
    limit = cache.most_bytes()
    print(
        f"{printable(folder)}, which "
        + (f"holds at most {limit / 1e9:g} GB:" if limit else "takes no models:")
    )
    for name, part in parts.items():
        print(f"  {plural(part['count'], name.removesuffix('s'))}, {part['bytes'] / 1e6:.1f} MB")
        if not cache.is_private(folder / name):
            print(f"  It is not used: others can write to {printable(folder / name)}. Remove that folder.")
