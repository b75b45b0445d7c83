"""The flags of the verbs that set up a cluster."""

import argparse

from tilewright.cli.flags import Verb, certificates_flag, target_flags


def add_cluster_verbs(verb: Verb) -> None:
    scheduler = verb("scheduler", "start a Dask scheduler, for workers to join", "scheduler --port 8786")
    _listening_flags(scheduler, "127.0.0.1", 8786)

    worker = verb(
        "worker", "measure and run on this machine for others", "worker --scheduler tcp://127.0.0.1:8786"
    )
    worker.add_argument("--scheduler", required=True, metavar="ADDRESS", help="the scheduler to join")
    target_flags(worker)
    _listening_flags(worker, None, 0)

    certificates = verb("certificates", "make the files for a cluster's mutual TLS", "certificates keys")
    certificates.add_argument("folder", metavar="FOLDER", help="where to write them")


def _listening_flags(parser: argparse.ArgumentParser, host: str | None, port: int) -> None:
    parser.add_argument(
        "--host",
        default=host,
        metavar="IP",
        help="this machine's address to listen on (default: 127.0.0.1; beyond loopback, give --certificates)",
    )
    parser.add_argument(
        "--port", type=int, default=port, metavar="N", help=f"0 takes any that is free (default: {port})"
    )
    certificates_flag(parser)
