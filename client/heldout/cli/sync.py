"""`sync`: delivers what `run --here` had to leave on disk. Its late imports need POSIX, and other commands do not."""

from __future__ import annotations

import argparse
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.base import Commands, Exit, add_command, connect, print_json, say, show
from heldout.errors import HeldoutError, UnreachableError


def register(commands: Commands) -> None:
    parser = add_command(commands, "sync", sync, "deliver the runs that `run --here` spooled to disk")
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="spools, or folders of them; default: all")
    parser.add_argument("--allow-missing", action="store_true", help="end a run even if an output cannot be stored")


def sync(args: argparse.Namespace) -> int:
    from heldout.here.folder import spool_root

    for path in args.paths:
        if not path.is_dir():
            raise HeldoutError(f"There is no spool at {path}. A spool is removed once it has been delivered.")
    roots = args.paths or [spool_root()]
    jobs = {job.resolve() for root in roots for pattern in ("job.json", "*/job.json") for job in root.glob(pattern)}
    client, results = connect(), []
    for path in sorted((job.parent for job in jobs), key=lambda each: each.name):
        results.append(result := _try_delivery(client, path, args.allow_missing))
        if result["error"]:
            say(f"{path} is kept: {result['error']}")
        elif not args.json:
            show(f"{client.link(result['id'])} {result['status']}")
    if args.json:
        print_json(results)
    elif not results:
        say("There is nothing to deliver.")
    return Exit.REFUSED if any(result["error"] for result in results) else Exit.OK


def _try_delivery(client: Client, path: Path, allow_missing: bool) -> Json:
    """One spool's fault does not hold up the others."""
    result = {"spool": str(path), "id": None, "status": None, "delivered": False, "error": None}
    try:
        return {**result, **_deliver_folder(client, path, allow_missing)}
    except UnreachableError:
        raise
    except (HeldoutError, OSError) as error:
        return {**result, "error": str(error)}


def _deliver_folder(client: Client, path: Path, allow_missing: bool) -> Json:
    from heldout.here.delivery import Delivery, ending_of
    from heldout.here.folder import SpoolFolder

    delivery = Delivery(SpoolFolder(path))
    if ending := ending_of(delivery.folder):
        run = delivery.complete(client, ending, allow_missing=allow_missing)
        say(*delivery.left_out)
        return {"id": run["id"], "status": run["status"], "delivered": True}
    run_id = delivery.open(client)
    while delivery.send_some(client):
        pass
    # This machine may not see the job's folder at all.
    delivery.outputs.send_settled(client, run_id, withdraw=False)
    # The job's own node may have no connection, so Stop reaches it through the spool.
    heartbeat = client.heartbeat(run_id)
    if heartbeat["stop"]:
        delivery.folder.write("stop", True)
    return {"id": run_id, "status": heartbeat["status"]}
