"""`tasks upload` and `tasks ls`. The console's own package adds `tasks check`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.base import Commands, Exit, add_command, connect, given, print_json, say, show, table
from heldout.errors import ApiError, HeldoutError

_COLUMN = {"metavar": "COLUMN"}
_FLAG = {"action": "store_const", "const": True}
OPTIONS: dict[str, Json] = {
    "prompt": {**_COLUMN, "action": "append", "help": "text or chat messages; repeat it to join columns"},
    "media": {**_COLUMN, "action": "append", "help": "images or audio: file names, embedded files or data URIs"},
    "instruction": {"metavar": "TEXT", "help": "ends every task's prompt, such as 'Transcribe this.'"},
    "answer": {**_COLUMN, "help": "'' for none"},
    "answer_after": {"metavar": "MARK", "help": "the answer is what follows this, such as '####'"},
    "answer_list": {"choices": ("any", "whole"), "help": "whether any item of a list passes, or only all of it"},
    "aliases": {**_COLUMN, "action": "append", "help": "more accepted answers"},
    "system": {**_COLUMN, "help": "a system message for each task"},
    "solution": {**_COLUMN, "help": "a whole right reply, for a warm start"},
    "choices": {**_COLUMN, "action": "append", "help": "a column that holds a list, or repeat it for each choice"},
    "distractors": {**_COLUMN, "action": "append", "help": "wrong choices, among which the answer is placed"},
    "tests": {**_COLUMN, "action": "append", "help": "Python that checks the reply's code; repeat it to join columns"},
    "tools": {**_COLUMN, "help": "tools that the model is offered; the answer is its calls"},
    "answer_form": {"choices": ("letter", "text", "from_0", "from_1"), "help": "how an answer names its choice"},
    "split": {**_COLUMN, "help": "holds train, validation or test"},
    "split_by_content": {**_FLAG, "help": "ignore the split that the files give"},
    "held_out_percent": {"metavar": "N", "type": int, "help": "when content decides; default: 25"},
    "evaluation_only": {**_FLAG, "help": "hold out every task"},
    "skip_bad_rows": {**_FLAG, "help": "leave out the rows that cannot be tasks"},
    "skip_conflicts": {**_FLAG, "help": "keep each prompt's first row, however many others have another answer"},
    "text_only": {**_FLAG, "help": "import the text of tasks that have images, sound or tools"},
    "sheet": {"metavar": "NAME"},
    "header_row": {"metavar": "N", "type": int, "help": "0 when there is no header"},
    "delimiter": {
        "metavar": "MARK",
        "type": lambda text: "\t" if text in ("tab", "\\t") else text,
        "help": ", ; | or tab",
    },
    "encoding": {"metavar": "NAME", "help": "such as cp1252"},
    "decimal_mark": {"choices": ("point", "comma"), "help": "of the answers"},
}
FILES_HELP = "a table, or a folder or archive of the images and audio that it names"
LISTINGS = {
    "bad_rows": "Rows that cannot be tasks",
    "overlap": "Overlap with held-out tasks, left out",
    "conflicts": "Repeats with another answer, left out",
    "duplicates": "Duplicates, left out",
}


def register(commands: Commands) -> Commands:
    group = commands.add_parser("tasks", help="check, upload and list the team's own tasks")
    inner = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser = add_command(inner, "upload", upload, "import files, or a Hugging Face dataset, as a task set")
    parser.add_argument("files", metavar="FILE", nargs="*", type=Path, help=FILES_HELP)
    parser.add_argument("--name", help="what the set is called")
    parser.add_argument("--dataset", metavar="OWNER/NAME", help="in place of files")
    parser.add_argument("--config", metavar="NAME", help="the dataset's configuration, or one of its files")
    parser.add_argument("--test-split", metavar="NAME", help="the dataset's split to hold out, where several could be")
    parser.add_argument("--revision", help="the dataset's branch, tag or commit")
    add_options(parser)
    add_command(inner, "ls", list_sets, "list the team's task sets, newest first")
    parser = add_command(inner, "grader", upload_grader, "upload a Python file of reward functions")
    parser.add_argument("file", metavar="FILE", type=Path, help="the files beside it that it imports go with it")
    parser.add_argument("others", metavar="OTHER", nargs="*", type=Path, help="a further helper, or a data file")
    return inner


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the files", "Whatever is left out is worked out from the files.")
    for name, settings in OPTIONS.items():
        group.add_argument(_flag(name), **settings)


def with_flag(message: str, option: str | None) -> str:
    return f"{message} See {_flag(option)}." if option else message


def report_lines(report: Json) -> Iterator[str]:
    splits = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in report["splits"].items() if count)
    only = " (evaluation only)" if report["evaluation_only"] else ""
    yield f"Tasks     {report['tasks']:,} from {report['rows']:,} rows: {splits}{only}"
    for role in (
        "prompt",
        "media",
        "answer",
        "aliases",
        "system",
        "solution",
        "choices",
        "distractors",
        "tests",
        "tools",
        "split",
    ):
        if columns := report["mapping"].get(role):
            yield f"{role.capitalize():<9} {columns if isinstance(columns, str) else ' + '.join(columns)}"
    if counts := report.get("media"):
        yield f"Files     {', '.join(f'{count:,} {kind}' for kind, count in counts.items())}"
    if report["grader"]:
        yield f"Grader    {report['grader']['description']}"
    yield from (f"Note      {note}" for note in report["notes"])
    for name, title in LISTINGS.items():
        if report[name]["count"]:
            yield from ("", f"{title}: {report[name]['count']:,}", *(f"  {each}" for each in report[name]["examples"]))


def upload(args: argparse.Namespace) -> int:
    if bool(args.files) == bool(args.dataset):
        raise HeldoutError("Give either files or --dataset.")
    # The console reads every row before it answers.
    client = connect(timeout=1800)
    try:
        made = client.post(
            "task-sets/", {**_files(client, args), **given(args, "name"), "options": given(args, *OPTIONS)}
        )
    except ApiError as error:
        option = str(error.problem.get("field")).removeprefix("options.")
        if option in (*OPTIONS, "config", "test_split") and not args.json:
            raise HeldoutError(with_flag(str(error.problem["detail"]), option)) from None
        raise
    if args.json:
        print_json(made)
    else:
        say(*report_lines(made["report"]), "", f"The task set is {made['name']}.")
        show(made["id"])
    return Exit.OK


def list_sets(args: argparse.Namespace) -> int:
    sets = list(connect().rows("task-sets/"))
    if args.json:
        print_json(sets)
    elif sets:
        rows = [
            (each["id"], f"{each['tasks']:,}", f"{each['splits'].get('held_out', 0):,}", each["name"]) for each in sets
        ]
        show(*table([("ID", "TASKS", "HELD OUT", "NAME"), *rows]))
    else:
        say("There are no task sets yet. Try `heldout tasks upload --help`.")
    return Exit.OK


def upload_grader(args: argparse.Namespace) -> int:
    stored = connect().upload_grader(args.file, *args.others)
    if args.json:
        print_json(stored)
    else:
        say(f"{stored['name']} has {', '.join(stored['functions'])}. A recipe's grader names it by this hash:")
        show(stored["sha256"])
    return Exit.OK


def _files(client: Client, args: argparse.Namespace) -> Json:
    if args.dataset:
        return client.post("task-sets/dataset/", given(args, "dataset", "config", "test_split", "revision"))
    return {"files": [{"upload": client.upload_task_file(path)["id"]} for path in args.files]}


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
