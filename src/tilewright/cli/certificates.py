"""`tilewright certificates`."""

import argparse

from tilewright.cluster import make_certificates


def execute(args: argparse.Namespace) -> None:
    make_certificates(args.folder)
    print(
        f"Wrote {args.folder}, good for two years. Each machine needs ca.pem and the file of its role: "
        "scheduler.pem, worker.pem or client.pem.\nKeep those three secret: each can run code on the cluster."
    )
