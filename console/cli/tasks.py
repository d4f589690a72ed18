"""`heldout tasks check`. It reads files as an upload would, with no server, database or Django."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from heldout.cli import tasks as client
from heldout.cli.base import Commands, Exit, add_command, given, print_json, say, show, table
from heldout.errors import HeldoutError
from heldout.files import task_file


def register(commands: Commands) -> None:
    parser = add_command(client.register(commands), "check", check, "print what files would import as, with no server")
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help=client.FILES_HELP)
    parser.add_argument("--out", metavar="FILE", type=Path, help="write all the tasks there, as JSON Lines")
    client.add_options(parser)


def check(args: argparse.Namespace) -> int:
    from environments.task_sets.importing import import_tasks
    from environments.task_sets.options import Options
    from environments.task_sets.readers.archives import Source, check_sizes
    from environments.task_sets.table import Unreadable
    from teams.refusals import Refused
    from teams.validation import validated

    if args.out and args.out.is_file() and any(map(args.out.samefile, args.files)):
        raise HeldoutError(f"--out would overwrite {args.out}.")
    with ExitStack() as stack:
        paths = [stack.enter_context(task_file(path)) for path in args.files]
        try:
            options = validated(Options, given(args, *client.OPTIONS))
            check_sizes([(path.name, path.stat().st_size) for path in paths])
        except (Refused, Unreadable) as error:
            raise HeldoutError(str(error)) from None
        # A pipe cannot be read twice.
        contents = (stack.enter_context(path.open("rb")) if path.is_file() else path.read_bytes() for path in paths)
        imported = import_tasks(list(map(Source, (path.name for path in paths), contents)), options)
    report = imported.report
    if args.json:
        print_json(report.model_dump(mode="json"))
    elif report.tasks:
        rows = [(task["split"], _short(task["answer"], 24), _short(task["prompt"], 80)) for task in report.sample]
        show(*client.report_lines(report.model_dump(mode="json")), "", *table([("SPLIT", "ANSWER", "PROMPT"), *rows]))
    if report.error:
        say(client.with_flag(report.error, report.option))
        return Exit.REFUSED
    if args.out:
        args.out.write_bytes(imported.content)
    return Exit.OK


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
