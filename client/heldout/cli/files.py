"""`export`, `pull`, `push` and `store`."""

from __future__ import annotations

import argparse
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    add_run_argument,
    connect,
    find_run,
    local_time,
    print_json,
    print_result,
    say,
    show,
    table,
)
from heldout.errors import ApiError, HeldoutError
from heldout.files import UNFINISHED_FOLDER, matches, sha256_of

NAMED = 10
ROUTES = {"zip": "evidence/", "csv": "attempts.csv", "jsonl": "attempts.jsonl", "dataset": "dataset.jsonl"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", export, "save a run's signed evidence bundle, or its attempts")
    add_run_argument(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: heldout-ID.zip")
    parser.add_argument(
        "--format",
        choices=list(ROUTES),
        help="default: by the file's ending, else zip; dataset is the passed training attempts",
    )
    parser.add_argument("--no-outputs", dest="outputs", action="store_false", default=None, help="list them by hash")

    parser = add_command(commands, "pull", pull, "download a run's outputs, and check their hashes")
    add_run_argument(parser)
    parser.add_argument("patterns", metavar="PATTERN", nargs="*", help="such as 'checkpoints/**'; default: all")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, help="default: heldout-ID")
    parser.add_argument("--model", action="store_true", help="only the trained adapter, with its model card")
    parser.add_argument("--force", action="store_true", help="replace files that differ")

    parser = add_command(commands, "push", push, "upload a run's model, card and evidence to the Hugging Face Hub")
    add_run_argument(parser)
    parser.add_argument("repo", metavar="OWNER/NAME", help="created if need be, with HF_TOKEN or your saved login")
    parser.add_argument(
        "--public", action="store_true", help="for anyone to read, with the run's tasks, answers and transcripts"
    )

    parser = add_command(commands, "store", store, "store files that a job made but that are not among its outputs")
    add_run_argument(parser)
    parser.add_argument("patterns", metavar="PATTERN", nargs="*", help="such as model.pt; default: all")
    parser.add_argument("--discard", action="store_true", help="delete them all from the worker instead")


def export(args: argparse.Namespace) -> int:
    client = connect()
    run_id = find_run(client, args.run)["id"]
    ending = args.output and args.output.suffix[1:].lower()
    form = args.format or (ending if ending in ROUTES else "zip")
    target = args.output or Path()
    if target.is_dir():
        target /= f"heldout-{run_id[:8]}.{'dataset.jsonl' if form == 'dataset' else form}"
    return save(client, f"runs/{run_id}/{ROUTES[form]}", target, args, outputs=args.outputs)


def save(client: Client, route: str, target: Path, args: argparse.Namespace, **query: Any) -> int:
    if target.exists() and not target.is_file():
        raise HeldoutError(f"{target} is not a regular file, so it cannot be replaced with the export.")
    target.parent.mkdir(parents=True, exist_ok=True)
    saved = client.download(route, target, **query)
    print_result(args, saved, saved["path"])
    return Exit.OK


def pull(args: argparse.Namespace) -> int:
    client = connect()
    run_id = find_run(client, args.run)["id"]
    folder, route = args.output or Path(f"heldout-{run_id[:8]}"), f"runs/{run_id}/outputs/"
    adapter = _adapter_of(client, run_id) if args.model else None
    outputs = _chosen(list(client.rows(route, limit=1000)), [*args.patterns, *([f"{adapter}/*"] if adapter else [])])
    # Every file is checked before any is written.
    targets = [_target(folder, output, args.force) for output in outputs]
    refusals = []
    for output, target in zip(outputs, targets):
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                client.download(route + quote(output["path"]), target, sha256=output["sha256"])
            except ApiError as error:
                # A file that is kept from a viewer must not cost them the rest.
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                refusals.append(str(error))
                continue
        if not args.json:
            show(str(folder / output["path"]))
    if adapter:
        _pull_card(client, run_id, folder / adapter / "README.md", args)
    page = client.get(route, limit=1)
    say(*output_notes(run_id, page))
    if refusals:
        raise HeldoutError("\n".join([*refusals, "Any other outputs were downloaded."]))
    if args.json:
        print_json({"folder": str(folder), "files": outputs, "missing": page["missing"]})
    elif not outputs and not page["left_out"]:
        say("This run has no outputs.")
    return Exit.OK


def push(args: argparse.Namespace) -> int:
    client = connect()
    pushed = client.push(find_run(client, args.run)["id"], args.repo, public=args.public)
    say(f"Pushed to a {'private' if pushed['private'] else 'public'} repository. Its card says: {pushed['summary']}")
    print_result(args, pushed, pushed["url"])
    return Exit.OK


def store(args: argparse.Namespace) -> int:
    client = connect()
    run_id = find_run(client, args.run)["id"]
    if args.discard and args.patterns:
        raise HeldoutError("--discard deletes all the files, so it takes no pattern. Store those that you want first.")
    if args.discard:
        client.discard_files(run_id)
    left = client.unstored_files(run_id) if args.discard else client.store_files(run_id, args.patterns)
    if args.json:
        print_json(left)
    if left["storing"]:
        say("The run's worker is offline. It stores the files when it comes back.")
        return Exit.UNREACHABLE
    if left["problem"]:
        say(left["problem"])
        return Exit.NOT_SUCCEEDED
    say("Discarded." if args.discard else f"Stored. To download the run's outputs: heldout pull {run_id[:8]}")
    say(*_unstored_notes(run_id, left))
    return Exit.OK


def output_notes(run_id: str, page: Json) -> list[str]:
    """Warnings about missing, unfinished and unstored files, from a page of the run's outputs."""
    notes = [f"The declared output {pattern} is missing." for pattern in page["missing"]]
    if page["unfinished"]:
        notes.append(
            f"The job ended in mid-save. Its last whole save stands, and the newer files are in {UNFINISHED_FOLDER}."
        )
    if page["left_out"]:
        notes.append(f"The imported bundle named {len(page['left_out']):,} of the run's outputs without carrying them.")
    return notes + _unstored_notes(run_id, page["unstored"])


def _unstored_notes(run_id: str, unstored: Json) -> list[str]:
    if not (count := unstored["count"]):
        return []
    rows = [("", file["path"], f"{file['size']:,} bytes", file["reason"]) for file in unstored["files"][:NAMED]]
    until = local_time(unstored["kept_until"])
    return [
        f"{count:,} file{'s' * (count != 1)} that the job made {'was' if count == 1 else 'were'} not stored:",
        *table(rows),
        *([f"  and {count - NAMED:,} more"] if count > NAMED else []),
        f"Kept until {until}, and then deleted."
        if unstored["expired"]
        else f"Kept on the worker until {until}. To store as outputs: heldout store {run_id[:8]}",
    ]


def _adapter_of(client: Client, run_id: str) -> str:
    if adapter := client.get(f"runs/{run_id}/model/")["adapter"]:
        return str(adapter["path"])
    raise HeldoutError("This run has no adapter from a recipe's finished training. Leave --model out for its outputs.")


def _pull_card(client: Client, run_id: str, target: Path, args: argparse.Namespace) -> None:
    if target.exists() and not args.force:
        say(f"{target} is kept as it is: pass --force to replace it.")
        return
    client.download(f"runs/{run_id}/model/card/", target)
    if not args.json:
        show(str(target))


def _chosen(outputs: list[Json], patterns: list[str]) -> list[Json]:
    tidy = [Path(pattern).as_posix() for pattern in patterns]
    for pattern in tidy:
        if not any(matches(pattern, output["path"]) for output in outputs):
            raise HeldoutError(f"This run has no output that matches {pattern}.")
    return [output for output in outputs if not tidy or any(matches(pattern, output["path"]) for pattern in tidy)]


def _target(folder: Path, output: Json, force: bool) -> Path | None:
    """None when the file is there already."""
    target = folder / output["path"]
    if not Path(os.path.realpath(target)).is_relative_to(os.path.realpath(folder)):
        raise HeldoutError(f"The output {output['path']} would land outside {folder}, so nothing was downloaded.")
    if not target.exists():
        return target
    if sha256_of(target) == output["sha256"]:
        return None
    if not force:
        raise HeldoutError(
            f"{target} differs from the run's output: pass --force to replace it, or choose a folder with -o."
        )
    return target
