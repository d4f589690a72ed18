"""`stop` and `resume`."""

from __future__ import annotations

import argparse

from heldout.cli.following import follow, started
from heldout.cli.frame import Commands, Exit, add_command, add_run_argument, connect, find_run
from heldout.cli.options import add_following, add_limits, given
from heldout.cli.summary import state_of
from heldout.cli.terminal import print_json, say, show
from heldout.errors import HeldoutError


def register(commands: Commands) -> None:
    parser = add_command(commands, "stop", stop, "stop a queued or running run; its outputs are kept")
    add_run_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="wait until it has ended")

    parser = add_command(commands, "resume", resume, "start a new run from an ended one's outputs")
    add_run_argument(parser)
    add_limits(parser)
    parser.add_argument("--no-time-limit", action="store_true", help="drop the ended run's time limit")
    add_following(parser)


def stop(args: argparse.Namespace) -> int:
    client = connect()
    run = client.stop(find_run(client, args.run)["id"])
    if args.follow:
        run = follow(run)
    if args.json:
        print_json(run)
    else:
        show(f"{run['id'][:8]} {state_of(run)}")
    # Nobody can say that a lost run's processes are gone.
    return Exit.NOT_SUCCEEDED if args.follow and run["status"] == "lost" else Exit.OK


def resume(args: argparse.Namespace) -> int:
    client = connect()
    parent = find_run(client, args.run)["id"]
    limits = given(args, "spending_limit", "time_limit")
    if args.no_time_limit and limits.setdefault("time_limit", None):
        raise HeldoutError("Give either --time-limit or --no-time-limit.")
    unstored = client.unstored_files(parent)
    run = client.post(f"runs/{parent}/resume/", limits, idempotency_key=args.idempotency_key)
    if unstored["count"] and not unstored["expired"]:
        say(
            f"The new run does not get the files that were not stored, such as {unstored['files'][0]['path']}.",
            f"To go on from those, stop it, run `heldout store {parent[:8]}`, and resume again.",
        )
    return started(client, run, args, with_log=run["kind"] == "custom")
