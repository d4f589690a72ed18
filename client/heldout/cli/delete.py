"""`delete`, and `uploads`, which lists what else there is to delete."""

from __future__ import annotations

import argparse
import sys
from urllib.parse import quote

from heldout.api import Client, Json
from heldout.cli.frame import Commands, Exit, add_command, connect, find_run
from heldout.cli.terminal import print_json, say, show, table
from heldout.errors import HeldoutError

_LISTS = {"task_set": "task-sets/", "grader": "graders/", "upload": "uploads/"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "delete", delete, "erase an ended run, a recipe, a task set, a grader or an upload")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("run", metavar="RUN", nargs="?", help="a run's id, the start of it, or its link")
    what.add_argument("--recipe", metavar="NAME", help="all its versions")
    for kind in _LISTS:
        what.add_argument(f"--{kind.replace('_', '-')}", metavar="ID", help="its id, name or SHA-256")
    parser.add_argument("--dry-run", action="store_true", help="only say what depends on it")
    parser.add_argument("--force", action="store_true", help="do not ask, even if ended runs depend on it")

    add_command(commands, "uploads", list_uploads, "list the team's uploads, newest first")


def delete(args: argparse.Namespace) -> int:
    client = connect()
    path, name = _find(client, args)
    found = client.dependents(path)
    say(*(f"The {each['kind']} {each['name']} depends on it. {each['effect']}" for each in found["dependents"]))
    if found["obstacle"] and not args.dry_run:
        raise HeldoutError(found["obstacle"])
    say(*filter(None, (found["obstacle"], *found["notes"])))
    if not args.dry_run:
        _confirm(name, found, args)
        # A recipe that has runs is otherwise only archived.
        client.delete(path, force=args.force or bool(found["dependents"]))
    if args.json:
        print_json({"deleted": not args.dry_run, **found})
    else:
        show(f"{name} was not deleted: this was a dry run." if args.dry_run else f"{name} was deleted.")
    return Exit.OK


def list_uploads(args: argparse.Namespace) -> int:
    uploads = list(connect().rows("uploads/"))
    if args.json:
        print_json(uploads)
    elif uploads:
        show(*table([("ID", "BYTES", "NAME"), *((each["id"], f"{each['size']:,}", each["name"]) for each in uploads)]))
    else:
        say("There are no uploads.")
    return Exit.OK


def _confirm(name: str, found: Json, args: argparse.Namespace) -> None:
    if args.force:
        return
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        say(f"Delete {name} for good? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise HeldoutError("Nothing was deleted.")
    elif found["dependents"]:
        raise HeldoutError(f"{name} was kept, because of what depends on it. Give --force to go ahead.")


def _find(client: Client, args: argparse.Namespace) -> tuple[str, str]:
    """Its path in the API, and its name."""
    if args.run is not None:
        run = find_run(client, args.run)
        return f"runs/{run['id']}/", run["name"]
    if args.recipe is not None:
        if "@" in args.recipe:
            raise HeldoutError("A recipe is deleted with all its versions, so give its name without @VERSION.")
        return f"recipes/{quote(args.recipe, safe='')}/", args.recipe
    kind = next(kind for kind in _LISTS if getattr(args, kind) is not None)
    reference, noun = getattr(args, kind), kind.replace("_", " ")
    rows = [row for row in client.rows(_LISTS[kind]) if reference in (row["id"], row["name"], row["sha256"])]
    if not rows:
        raise HeldoutError(f"This token's team has no {noun} {reference}.")
    if len(rows) > 1:
        raise HeldoutError(f"More than one {noun} is {reference}. Give an id: {', '.join(row['id'] for row in rows)}.")
    return f"{_LISTS[kind]}{rows[0]['id']}/", rows[0]["name"]
