from __future__ import annotations

import argparse
import os
import re
import shutil
import stat
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    add_command,
    add_following,
    add_labels,
    add_limits,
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
from heldout.errors import ApiError, HeldoutError
from heldout.files import holds_credentials, matches
from heldout.transport import data_dir

# MERGED packing.py: The current folder as a zip. Git itself says what is ignored, so every rule means what it means
# MERGED to git.
MAX_MIB = 2048
MAX_FILES = 200_000
ADVICE = "add it to .gitignore, and pass data with --input"
NAMED = 10


def add_include(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--include", metavar="PATTERN", action="append", help="upload it, though it looks like a key")


def pack(folder: Path, archive: Path, include: Sequence[str] = ()) -> int:
    """The same files always give the same bytes, so the hash identifies the code. Returns how many there are."""
    paths = _without_credentials(folder.resolve(), _wanted(folder.resolve()), include)
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in paths:
            _add(zipped, folder.resolve(), path)
    return len(paths)


def _wanted(folder: Path) -> list[Path]:
    listed = sorted(set(_listed(folder)))
    # A virtual environment does not work on another machine, and a data folder holds a console's keys.
    unwanted = {path.parent for path in listed if path.name == "pyvenv.cfg"} - {folder} | {data_dir().resolve()}
    unwanted |= {parent for parent in {path.parent for path in listed} if _is_data_folder(parent)}
    inside = sorted(each for each in unwanted if each.is_relative_to(folder))
    left_out = [each for each in inside if any(path.is_relative_to(each) for path in listed)]
    say(*(f"{each} is not code, so it is left out." for each in left_out))
    paths = [path for path in listed if not any(path.is_relative_to(each) for each in left_out)]
    sizes = {path: path.lstat().st_size for path in paths}
    if len(paths) > MAX_FILES:
        raise HeldoutError(f"The folder holds {len(paths):,} files, and code is limited to {MAX_FILES:,}.")
    if sum(sizes.values()) > MAX_MIB * 2**20:
        largest = max(sizes, key=sizes.__getitem__).relative_to(folder)
        raise HeldoutError(f"Code is limited to {MAX_MIB:,} MiB, and the largest file is {largest}: {ADVICE}.")
    return paths


def _without_credentials(folder: Path, paths: list[Path], include: Sequence[str]) -> list[Path]:
    """Every member of the team can run the uploaded code, and so read it."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    asked = [Path(pattern).as_posix() for pattern in include]
    private = {
        path: name
        for path, name in names.items()
        if holds_credentials(path, name) and not any(matches(pattern, name) for pattern in asked)
    }
    if private:
        more = f" and {len(private) - NAMED:,} more" if len(private) > NAMED else ""
        say(
            f"Left out, as likely to hold credentials: {', '.join(list(private.values())[:NAMED])}{more}.",
            "Give a job its keys with --secret. To upload such a file all the same, name it with --include.",
        )
    return [path for path in paths if path not in private]


def _is_data_folder(folder: Path) -> bool:
    """As `heldout up --data-dir` makes it. This process may know the console only by its address."""
    return (folder / "addresses.json").exists() and (folder / "connection.json").exists()


def _listed(folder: Path) -> Iterator[Path]:
    for path in _by_git(folder) if shutil.which("git") else _without_git(folder):
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and path != folder and (path / ".git").exists():
            yield from _listed(path)


def _by_git(folder: Path) -> list[Path]:
    in_repository = any((each / ".git").exists() for each in (folder, *folder.parents))
    # Run from a folder that its repository ignores, the user still means that folder's files.
    if in_repository and (names := _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")):
        return names
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--quiet", "--bare", empty)
        return _git(folder, f"--git-dir={empty}", "--work-tree=.", "ls-files", "-z", "--others", "--exclude-standard")


def _git(folder: Path, *arguments: str) -> list[Path]:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise HeldoutError(f"Git cannot list {folder}: {' '.join(done.stderr.decode(errors='replace').split())}")
    return [folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _without_git(folder: Path) -> list[Path]:
    paths = list(folder.rglob("*"))
    if any(path.name in (".git", ".gitignore") for path in paths) or any(
        (up / ".git").exists() for up in folder.parents
    ):
        raise HeldoutError("Honouring .gitignore needs git: install it, or pass an archive with --code.")
    return paths


def _add(zipped: zipfile.ZipFile, folder: Path, path: Path) -> None:
    name = path.relative_to(folder).as_posix()
    if name != name.encode(errors="replace").decode():
        raise HeldoutError(f"The name of {name} is not UTF-8: rename the file, or add it to .gitignore.")
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    if path.is_symlink():
        entry.external_attr = (stat.S_IFLNK | 0o777) << 16
        zipped.writestr(entry, _inner_target(folder, path))
        return
    status = path.stat()
    entry.external_attr = (stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)) << 16
    entry.file_size = status.st_size
    with path.open("rb") as source, zipped.open(entry, "w") as target:
        shutil.copyfileobj(source, target)


def _inner_target(folder: Path, link: Path) -> bytes:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(folder):
        raise HeldoutError(f"{link.relative_to(folder)} is a link to {target}, outside the folder: {ADVICE}.")
    return os.fsencode(os.path.relpath(target, link.parent))


# MERGED run.py: `run`: a user's own command, on a worker or, with --here, wherever it is typed.
DESCRIPTIONS = (
    *("name", "tags", "notes", "mode", "outputs", "environment", "model_label", "algorithm_label"),
    *("task_target", "final_step"),
)
PASSED_ON = ("spending_limit", "time_limit", "setup_command", "runtime", "image", "gpus", "memory_mb", "disk_mb")
ONLY_ON_A_WORKER = (
    *PASSED_ON,
    "idempotency_key",
    "secret",
    "input",
    "code",
    "git_url",
    "git_ref",
    "no_code",
    "include",
)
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
        _check_first(client, body)
    body["inputs"] = [_input(client, name, source) for name, source in args.input or []]
    body["code"] = _code(client, args)
    if not (args.outputs or wants_to_follow(args) or args.json):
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
    is_a_line = len(words) == 1 and re.search(r"[\s;|&<>]", words[0]) and not shutil.which(words[0])
    return ["sh", "-c", words[0]] if is_a_line else words


def _check_first(client: Client, body: Json) -> None:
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
