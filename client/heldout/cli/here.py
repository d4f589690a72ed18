"""`run --here`: runs a command on this machine, and reports it as an external run. It needs POSIX."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import sys
from contextlib import ExitStack, redirect_stdout

from heldout.api import Client, Json
from heldout.cli.base import Exit, connect, print_json, say
from heldout.cli.following import ended
from heldout.errors import ApiError, HeldoutError
from heldout.here.delivery import Delivery, Reporter
from heldout.here.folder import SpoolFolder, claim_run_key, find_placement, spool_root, try_lock
from heldout.here.job import Job
from heldout.protocol import without_arguments
from heldout.transport import NotConfiguredError

GRACE_SECONDS = 30
LEAST_IDLE_SECONDS = 10
# A node with no route to the console should not wait long to learn that.
OPENING_TIMEOUT = 10
LIVE_TIMEOUT = 60
LAST_RETRY_SECONDS = 30


def run_here(command: list[str], body: Json, args: argparse.Namespace) -> int:
    """Exits as the command does, whatever becomes of the console."""
    _check(body)
    # All that share a key must send the same launch, and their commands may differ, as by `--node_rank` or `--resume`.
    name = args.job_key or " ".join(without_arguments(command)) or "External run"
    body = {"name": " ".join(name.split())[:80], **body}
    with ExitStack() as held:
        delivery = Delivery(_make_folder(command, body, args, held))
        reporter = _open(delivery)
        grace = GRACE_SECONDS if args.grace_seconds is None else args.grace_seconds
        job = Job(delivery.folder, grace, lambda: reporter.stop_requested)
        known = {"HELDOUT_RUN_ID": delivery.run_id} if delivery.run_id else {}
        reporter.start()
        job.run(command, known | dict(args.env), stdout=2 if args.json else 1)
        ending = {"finish": job.ending(), "outputs": delivery.outputs.scan()}
        status = _deliver(delivery, reporter, ending, args)
    return job.exit_code or (status if ending["finish"]["status"] == "succeeded" else Exit.NOT_SUCCEEDED)


def _check(body: Json) -> None:
    """With no console to ask, these would be found only when the job is over."""
    for pattern in body.get("outputs", []):
        if pattern.startswith("/") or ".." in pattern.split("/") or not pattern.strip("./"):
            raise HeldoutError(f"--output {pattern} must be a path inside this folder, without '..'.")
    if body.get("idle_timeout", LEAST_IDLE_SECONDS) < LEAST_IDLE_SECONDS:
        raise HeldoutError(
            f"--idle-timeout must be at least {LEAST_IDLE_SECONDS} seconds, to leave room for a heartbeat."
        )


def _make_folder(command: list[str], body: Json, args: argparse.Namespace, held: ExitStack) -> SpoolFolder:
    placement, root = find_placement([command, body, args.env], args.job_key, args.ranks), spool_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if placement.key and placement.ranks == 1 and not args.job_key:
        key, key_lock = claim_run_key(root, placement)
        held.enter_context(key_lock)
        placement = dataclasses.replace(placement, key=key)
    folder = SpoolFolder.create(root)
    if lock := try_lock(folder.heartbeat_file):
        held.enter_context(lock)
    folder.describe(dict(body), placement)
    return folder


def _open(delivery: Delivery) -> Reporter:
    client, problem = None, None
    try:
        client = connect(0, timeout=LIVE_TIMEOUT)
        say(client.link(delivery.open(connect(0, timeout=OPENING_TIMEOUT))))
    except HeldoutError as error:
        # A launch that the console refuses as written would be refused by every later sync too.
        if isinstance(error, ApiError) and error.status in (400, 409, 413):
            delivery.folder.remove()
            raise
        problem = "No console is configured" if isinstance(error, NotConfiguredError) else str(error).rstrip(".")
        say(f"{problem}. The job runs all the same, and is spooled to disk.")
    reporter = Reporter(delivery, client, say)
    reporter.problem = problem
    return reporter


def _deliver(delivery: Delivery, reporter: Reporter, ending: Json, args: argparse.Namespace) -> int:
    try:
        delivery.folder.write("ending", ending)
        reporter.close()
        client = connect(LAST_RETRY_SECONDS if delivery.run_id else 0)
        run = delivery.complete(client, ending, allow_missing=True)
    except (HeldoutError, OSError, KeyboardInterrupt) as error:
        if str(error) and not reporter.problem:
            say(str(error))
        say(f"The run is not delivered yet. To send it: heldout sync {shlex.quote(str(delivery.folder.path))}")
        for name in delivery.outputs.set_aside(ending["outputs"]):
            say(f"The output {name} could not be copied into the spool. Leave it as it is until you have synced.")
        if args.json:
            print_json({"id": delivery.run_id, "spool": str(delivery.folder.path), "ending": ending["finish"]})
        return Exit.UNREACHABLE if args.fail_unless_improved else Exit.OK
    say(*delivery.left_out)
    return _conclude(client, run, args)


def _conclude(client: Client, run: Json, args: argparse.Namespace) -> int:
    waits = args.fail_unless_improved or args.follow
    try:
        run = client.wait(run["id"]) if waits else run
        # One summary is enough, and the rank that ends the run is the one that can give it.
        if waits or args.json or run["status"] not in ("running", "stopping"):
            # Standard output is the job's, and may be going to a file.
            with redirect_stdout(sys.stdout if args.json else sys.stderr):
                say("")
                status = ended(client, run, args)
            return status if waits else Exit.OK
    except HeldoutError as error:
        say(str(error))
        return Exit.UNREACHABLE if waits else Exit.OK
    return Exit.OK
