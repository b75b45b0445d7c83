"""`tilewright scheduler`, `tilewright worker` and `tilewright certificates`, which set up a cluster."""

import argparse

from tilewright.cli.flags import Subcommands, certificates_flag, target_flags


def add_scheduler(commands: Subcommands) -> None:
    parser = commands.add(
        "scheduler", "start a Dask scheduler, for workers to join", "--port 8786", _scheduler
    )
    _listening_flags(parser, "127.0.0.1", 8786)


def _scheduler(args: argparse.Namespace) -> None:
    from tilewright.cluster import run_scheduler

    run_scheduler(host=args.host, port=args.port, certificates=args.certificates)


def add_worker(commands: Subcommands) -> None:
    parser = commands.add(
        "worker", "measure and run on this machine for others", "--scheduler tcp://127.0.0.1:8786", _worker
    )
    parser.add_argument("--scheduler", required=True, metavar="ADDRESS", help="the scheduler to join")
    target_flags(parser)
    _listening_flags(parser, None, 0)


def _worker(args: argparse.Namespace) -> None:
    from tilewright.cluster import run_worker

    run_worker(
        args.scheduler,
        target=args.target,
        threads=args.threads,
        host=args.host,
        port=args.port,
        certificates=args.certificates,
    )


def add_certificates(commands: Subcommands) -> None:
    parser = commands.add("certificates", "make the files for a cluster's mutual TLS", "keys", _certificates)
    parser.add_argument("folder", metavar="FOLDER", help="where to write them")


def _certificates(args: argparse.Namespace) -> None:
    from tilewright.cluster import make_certificates

    make_certificates(args.folder)
    print(
        f"Wrote {args.folder}, good for two years. Each machine needs ca.pem and the file of its role: "
        "scheduler.pem, worker.pem or client.pem.\nKeep those three secret: each can run code on the cluster."
    )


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
