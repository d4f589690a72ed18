"""`ls`, `show`, `logs`, `stop`, `resume`, `merge`, `delete` and `uploads`."""

from __future__ import annotations

import argparse
import sys
from itertools import islice
from urllib.parse import quote

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    add_following,
    add_limits,
    add_run_argument,
    connect,
    find_run,
    given,
    local_time,
    positive,
    print_json,
    print_result,
    say,
    show,
    table,
)
from heldout.cli.following import (
    UNKNOWN,
    LogPrinter,
    cost_of,
    ended,
    follow,
    following_client,
    print_run,
    started,
    state_of,
    wants_to_follow,
)
from heldout.errors import HeldoutError

PAGE_ROWS = 200

_LISTS = {"task_set": "task-sets/", "grader": "graders/", "upload": "uploads/"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "ls", list_runs, "list the team's runs, newest first")
    parser.add_argument("words", metavar="WORD", nargs="*", help="searched for in names, labels, tags and notes")
    parser.add_argument("--status", action="append", help="may be repeated")
    for name in ("verdict", "kind", "recipe", "tag"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--sort", metavar="COLUMN", help="such as name or config.lr; --sort=-cost for descending")
    parser.add_argument("--archived", action="store_const", const="any", help="include archived runs")
    parser.add_argument("-n", "--limit", metavar="N", type=positive, default=50, help="default: %(default)s")

    parser = add_command(commands, "show", show_run, "show a run's status, cost, phases and verdict")
    add_run_argument(parser)
    add_following(parser)

    parser = add_command(commands, "logs", logs, "print a run's log")
    add_run_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="to the end; exit 1 unless the run succeeded")

    parser = add_command(commands, "stop", stop, "stop a queued or running run; its outputs are kept")
    add_run_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="wait until it has ended")

    parser = add_command(commands, "resume", resume, "start a new run from an ended one's outputs")
    add_run_argument(parser)
    add_limits(parser)
    parser.add_argument("--no-time-limit", action="store_true", help="drop the ended run's time limit")
    add_following(parser)

    parser = add_command(commands, "delete", delete, "erase an ended run, a recipe, a task set, a grader or an upload")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("run", metavar="RUN", nargs="?", help="a run's id, the start of it, or its link")
    what.add_argument("--recipe", metavar="NAME", help="all its versions")
    for kind in _LISTS:
        what.add_argument(f"--{kind.replace('_', '-')}", metavar="ID", help="its id, name or SHA-256")
    parser.add_argument("--dry-run", action="store_true", help="only say what depends on it")
    parser.add_argument("--force", action="store_true", help="do not ask, even if ended runs depend on it")

    add_command(commands, "uploads", list_uploads, "list the team's uploads, newest first")

    parser = add_command(commands, "merge", merge, "merge a run's adapter into its base model, on a worker")
    add_run_argument(parser)
    add_limits(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="wait for the end; exit 1 unless it succeeded")
    parser.set_defaults(fail_unless_improved=False)


def list_runs(args: argparse.Namespace) -> int:
    filters = given(args, "status", "verdict", "kind", "recipe", "tag", "sort", "archived")
    rows = connect().rows("runs/", q=" ".join(args.words) or None, limit=min(args.limit + 1, PAGE_ROWS), **filters)
    runs = list(islice(rows, args.limit))
    if args.json:
        print_json(runs)
    elif runs:
        show(*table([("ID", "STATUS", "VERDICT", "COST", "CREATED", "NAME"), *map(_row, runs)]))
    else:
        say("No run matches." if filters or args.words else "There are no runs yet. Try `heldout launch --help`.")
    if next(rows, None):
        say(f"These are the first {args.limit:,}. Raise --limit to see more.")
    return Exit.OK


def _row(run: Json) -> tuple[str, ...]:
    return (
        run["id"][:8],
        run["status"],
        run["verdict"] or UNKNOWN,
        cost_of(run),
        local_time(run["created_at"]),
        run["name"] + (" (resumed)" if run["resumes"] else ""),
    )


def show_run(args: argparse.Namespace) -> int:
    client = connect()
    run = find_run(client, args.run)
    if wants_to_follow(args):
        return ended(client, follow(run), args)
    print_run(client, run, args)
    return Exit.OK


def logs(args: argparse.Namespace) -> int:
    client = connect()
    run = find_run(client, args.run)
    printer = LogPrinter(following_client() if args.follow else client, as_json=args.json)
    if not args.follow:
        printer.catch_up(run)
        printer.close()
        return Exit.OK
    run = follow(run, printer)
    if run["status"] == "succeeded":
        return Exit.OK
    say(state_of(run))
    return Exit.NOT_SUCCEEDED


def stop(args: argparse.Namespace) -> int:
    client = connect()
    run: Json = client.stop(find_run(client, args.run)["id"])
    if args.follow:
        run = follow(run)
    print_result(args, run, f"{run['id'][:8]} {state_of(run)}")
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


def merge(args: argparse.Namespace) -> int:
    client = connect()
    route = f"runs/{find_run(client, args.run)['id']}/model/merge/"
    run = client.post(route, given(args, "spending_limit", "time_limit"), idempotency_key=args.idempotency_key)
    status = started(client, run, args, with_log=True)
    if not status:
        say(f"To fetch the model{'' if args.follow else ' once it has ended'}: heldout pull {run['id'][:8]}")
    return status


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
    print_result(
        args,
        {"deleted": not args.dry_run, **found},
        f"{name} was not deleted: this was a dry run." if args.dry_run else f"{name} was deleted.",
    )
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


def list_uploads(args: argparse.Namespace) -> int:
    uploads = list(connect().rows("uploads/"))
    if args.json:
        print_json(uploads)
    elif uploads:
        show(*table([("ID", "BYTES", "NAME"), *((each["id"], f"{each['size']:,}", each["name"]) for each in uploads)]))
    else:
        say("There are no uploads.")
    return Exit.OK
