"""`run`: a user's own command, on a worker or, with --here, on this machine."""

from __future__ import annotations

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    add_command,
    add_following,
    add_labels,
    add_limits,
    add_placement,
    connect,
    find_run,
    given,
    pair,
    positive,
    say,
    seconds,
    setting,
)
from heldout.cli.following import started, wants_to_follow
from heldout.cli.packing import add_include, pack
from heldout.errors import ApiError, HeldoutError

DESCRIPTIONS = (
    *("name", "tags", "notes", "mode", "outputs", "environment", "model_label", "algorithm_label"),
    *("task_target", "final_step"),
)
PASSED_ON = (
    *("spending_limit", "time_limit", "setup_command", "runtime", "image", "gpus", "memory_mb", "disk_mb"),
    *("cluster", "nodes"),
)
CODE_OPTIONS = ("code", "git_url", "git_ref", "no_code", "include")
ONLY_ON_A_WORKER = (*PASSED_ON, "idempotency_key", "secret", "input", *CODE_OPTIONS)
ONLY_HERE = ("idle_timeout", "job_key", "ranks")


def register(commands: Commands) -> None:
    parser = add_command(commands, "run", run, "run your own command: on a worker, with this folder, or --here")
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("words", metavar="COMMAND", nargs=argparse.REMAINDER, help="words, or one line for sh -c")
    _add_descriptions(parser)
    add_limits(parser)
    add_following(parser)
    parser.add_argument("--output", dest="outputs", metavar="PATTERN", action="append", help="files to keep")
    parser.add_argument("--env", metavar="NAME=VALUE", type=pair, action="append", default=[])
    parser.add_argument("--grace-seconds", metavar="TIME", type=seconds, help="from SIGTERM to SIGKILL; default: 30")
    _add_worker_options(parser.add_argument_group("on a worker"))
    here = parser.add_argument_group("on this machine")
    here.add_argument("--here", action="store_true", help="run the command here, and report it as an external run")
    here.add_argument("--idle-timeout", metavar="TIME", type=seconds, help="lost after this silence; default: 1h")
    here.add_argument("--job-key", metavar="KEY", help="ranks and restarts that share it report to one run")
    here.add_argument("--ranks", metavar="N", type=positive, help="how many of these commands make up the run")


def _add_descriptions(parser: argparse.ArgumentParser) -> None:
    add_labels(parser)
    parser.add_argument("--config", metavar="NAME=VALUE", type=setting, action="append", help="a sortable column")
    parser.add_argument("--environment", metavar="ID", help="an entry of the catalog")
    parser.add_argument("--mode", choices=["train_and_compare", "evaluate"])
    parser.add_argument("--model-label", metavar="TEXT")
    parser.add_argument("--algorithm-label", metavar="TEXT", help="such as GRPO; it only describes the run")
    parser.add_argument("--task-target", metavar="N", type=int, help="attempts expected in each phase")
    parser.add_argument("--final-step", metavar="N", type=int, help="the step whose evaluation counts")


def _add_worker_options(group: argparse._ArgumentGroup) -> None:
    add_placement(group)
    group.add_argument("--setup-command", metavar="LINE", help="runs first, through sh -c")
    group.add_argument("--runtime", choices=["process", "bubblewrap", "docker"])
    group.add_argument("--image", help="a Docker image")
    for name in ("gpus", "memory-mb", "disk-mb"):
        group.add_argument(f"--{name}", metavar="N", type=int)
    group.add_argument("--secret", metavar="NAME", action="append", help="a team secret, given as a variable")
    group.add_argument(
        "--input", metavar="NAME=FROM", type=pair, action="append", help="FILE, run:ID[/PATH] or folder:NAME"
    )
    code = group.add_mutually_exclusive_group()
    code.add_argument("--code", metavar="PATH", type=Path, help="a folder, zip or tar; default: this folder")
    code.add_argument("--git-url", metavar="URL")
    code.add_argument("--no-code", action="store_true", default=None, help="upload nothing")
    group.add_argument("--git-ref", metavar="REF")
    add_include(group)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    command, body = _command(args.words), given(args, *DESCRIPTIONS)
    if args.config:
        body["config"] = dict(args.config)
    if args.here:
        # Imported here, because it needs POSIX and the other commands do not.
        from heldout.cli.here import run_here

        return run_here(command, {**body, "external": True, **given(args, "idle_timeout")}, args)
    body.update(
        given(args, *PASSED_ON, "grace_seconds"), command=command, env=dict(args.env), secrets=args.secret or []
    )
    client = connect()
    if not args.idempotency_key:
        _preview(client, body)
    body["inputs"] = [_input(client, name, source) for name, source in args.input or []]
    body["code"] = _code(client, args)
    if not (args.outputs or args.cluster or wants_to_follow(args) or args.json):
        say("With no --output, files that the job makes stay on its worker only for a time. `heldout show` names them.")
    return started(client, client.launch(body, idempotency_key=args.idempotency_key), args, with_log=True)


def _check_options(args: argparse.Namespace) -> None:
    for name in given(args, *(ONLY_ON_A_WORKER if args.here else ONLY_HERE)):
        cause = "is for runs on a worker, so it cannot go with --here" if args.here else "needs --here"
        raise HeldoutError(f"--{name.replace('_', '-')} {cause}.")
    if args.git_ref and not args.git_url:
        raise HeldoutError("--git-ref needs --git-url.")


def _command(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words or not words[0].strip():
        raise HeldoutError("Give the command after --, as in: heldout run -- python train.py")
    is_shell_line = len(words) == 1 and re.search(r"[\s;|&<>]", words[0]) and not shutil.which(words[0])
    return ["sh", "-c", words[0]] if is_shell_line else words


def _preview(client: Client, body: Json) -> None:
    """So that a missing limit or a spent budget is refused before a long upload."""
    if blockers := client.post("runs/preview/", body)["blockers"]:
        raise ApiError(400, {**blockers[0], "errors": blockers})


def _input(client: Client, name: str, source: str) -> Json:
    kind, _, rest = source.partition(":")
    if kind == "folder":
        return {"name": name, "folder": rest}
    if kind == "run":
        reference, _, path = rest.partition("/")
        return {"name": name, "run": find_run(client, reference)["id"], "path": path or None}
    file = Path(source)
    if not file.is_file():
        raise HeldoutError(
            f"The input {name} must be one file, run:ID[/PATH] or folder:NAME, and {source} is none of these."
        )
    return {"name": name, "upload": client.upload(file)["id"]}


def _code(client: Client, args: argparse.Namespace) -> Json | None:
    if args.git_url or args.no_code:
        return given(args, "git_url", "git_ref") or None
    source = args.code or Path()
    if not source.is_dir():
        return {"upload": client.upload(source)["id"]}
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "code.zip")
        count = pack(source, archive, args.include or ())
        say(f"Uploading {count:,} file{'s' * (count != 1)} ({archive.stat().st_size:,} bytes).")
        return {"upload": client.upload(archive)["id"]}
