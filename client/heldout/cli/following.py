"""Waiting for a run, and telling a person or a script how it ended."""

from __future__ import annotations

import argparse

from heldout.api import Client, Json, is_over
from heldout.cli.files import output_notes
from heldout.cli.frame import Exit, connect
from heldout.cli.log_printer import LogPrinter
from heldout.cli.progress import Progress
from heldout.cli.summary import describe, state_of
from heldout.cli.terminal import print_json, say, show

# Long enough for the console to be restarted under a run.
OUTAGE_SECONDS = 600


def patient_client() -> Client:
    return connect(OUTAGE_SECONDS)


def wants_to_follow(args: argparse.Namespace) -> bool:
    return args.follow or args.fail_unless_improved


def started(client: Client, run: Json, args: argparse.Namespace, *, with_log: bool = False) -> int:
    """What every command that starts a run does next."""
    if wants_to_follow(args):
        say(client.link(run["id"]))
        log = LogPrinter(patient_client()) if with_log and not args.json else None
        return ended(client, follow(run, log), args, after_log=log)
    if args.json:
        print_json(run)
    else:
        say(f"{run['name']} is {state_of(run)}")
        show(client.link(run["id"]))
    return Exit.OK


def follow(run: Json, log: LogPrinter | None = None) -> Json:
    progress = Progress()
    try:
        for latest in patient_client().watch(run["id"]):
            run = latest
            if log:
                progress.clear()
                log.catch_up(run)
            if not (is_over(run) or (log and log.mid_line)):
                progress.update(run)
    except KeyboardInterrupt:
        progress.clear()
        say(f"The run goes on. To end it: heldout stop {run['id'][:8]}")
        raise
    finally:
        progress.clear()
        if log:
            log.close()
    return run


def ended(client: Client, run: Json, args: argparse.Namespace, after_log: LogPrinter | None = None) -> int:
    if after_log and run["log_size"]:
        show(*[""] * (1 + after_log.mid_line))
    return exit_status(run, print_run(client, run, args), args)


def print_run(client: Client, run: Json, args: argparse.Namespace) -> Json | None:
    """Returns the comparison, which is asked for anew: evidence may have changed since the run ended."""
    comparison = client.comparison(run["id"]) if run["concluded_at"] else None
    outputs = client.get(f"runs/{run['id']}/outputs/", limit=1) if run["ingested_at"] else None
    if args.json:
        print_json({**run, "comparison": comparison, "unstored": outputs and outputs["unstored"]})
    else:
        show(*describe(run, client.link(run["id"]), comparison))
    if outputs and (notes := output_notes(run["id"], outputs)):
        say(*notes) if args.json else show("", *notes)
    return comparison


def exit_status(run: Json, comparison: Json | None, args: argparse.Namespace) -> int:
    if run["status"] != "succeeded":
        return Exit.NOT_SUCCEEDED
    if args.fail_unless_improved and not (comparison and comparison["verdict"] == "improved"):
        return Exit.NOT_IMPROVED
    return Exit.OK
