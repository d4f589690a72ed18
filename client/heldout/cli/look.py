"""`ls`, `show` and `logs`."""

from __future__ import annotations

import argparse
from itertools import islice

from heldout.api import Json
from heldout.cli.following import ended, follow, patient_client, print_run, wants_to_follow
from heldout.cli.frame import Commands, Exit, add_command, add_run_argument, connect, find_run
from heldout.cli.log_printer import LogPrinter
from heldout.cli.options import add_following, given, positive
from heldout.cli.summary import UNKNOWN, cost_of, state_of
from heldout.cli.terminal import local_time, print_json, say, show, table

PAGE_ROWS = 200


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
    printer = LogPrinter(patient_client() if args.follow else client, as_json=args.json)
    if not args.follow:
        printer.catch_up(run)
        printer.close()
        return Exit.OK
    run = follow(run, printer)
    if run["status"] == "succeeded":
        return Exit.OK
    say(state_of(run))
    return Exit.NOT_SUCCEEDED
