"""`tilewright scheduler`."""

import argparse

from tilewright.cluster import run_scheduler


def execute(args: argparse.Namespace) -> None:
    run_scheduler(host=args.host, port=args.port, certificates=args.certificates)
