"""`merge`: a run's adapter and its base as one model."""

from __future__ import annotations

import argparse

from heldout.cli.following import started
from heldout.cli.frame import Commands, add_command, add_run_argument, connect, find_run
from heldout.cli.options import add_limits, given
from heldout.cli.terminal import say


def register(commands: Commands) -> None:
    parser = add_command(commands, "merge", merge, "merge a run's adapter into its base model, on a worker")
    add_run_argument(parser)
    add_limits(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="wait for the end; exit 1 unless it succeeded")
    parser.set_defaults(fail_unless_improved=False)


def merge(args: argparse.Namespace) -> int:
    client = connect()
    route = f"runs/{find_run(client, args.run)['id']}/model/merge/"
    run = client.post(route, given(args, "spending_limit", "time_limit"), idempotency_key=args.idempotency_key)
    status = started(client, run, args, with_log=True)
    if not status:
        say(f"To fetch the model{'' if args.follow else ' once it has ended'}: heldout pull {run['id'][:8]}")
    return status
