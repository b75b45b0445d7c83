"""`tilewright worker`."""

import argparse

from tilewright.cluster import run_worker


def execute(args: argparse.Namespace) -> None:
    run_worker(
        args.scheduler,
        target=args.target,
        threads=args.threads,
        host=args.host,
        port=args.port,
        certificates=args.certificates,
    )
