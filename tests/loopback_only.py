"""The `tilewright` command, in a process that ends at once if it reaches beyond loopback or sends a datagram.

On its way out it says which of the compiler's packages it imported.
"""

import os
import socket
import sys

HEAVY = (
    "onnx",
    "tilewright.codegen",
    "tilewright.frontend",
    "tilewright.spaces",
    "tilewright.lower",
)


def guard(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        allowed = args[0].type == socket.SOCK_STREAM and args[1][0] == "127.0.0.1"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        allowed = args[0] == "127.0.0.1"
    else:
        return
    if not allowed:
        print(f"BEYOND LOOPBACK: {event} {args}", file=sys.stderr, flush=True)
        os._exit(99)


if __name__ == "__main__":
    sys.addaudithook(guard)
    import tilewright
    from tilewright.cli import main

    tilewright.__version__ = os.environ.get("PRETENDED_VERSION", tilewright.__version__)
    status = main()
    print("imported:", *(name for name in HEAVY if name in sys.modules))
    sys.exit(status)
