"""`evaluate`: a recipe's base model alone, or any checkpoint against its base."""

from __future__ import annotations

import argparse
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.following import started
from heldout.cli.frame import Commands, add_command, connect, find_run
from heldout.cli.launch import add_scoring, launch
from heldout.cli.options import add_following, given
from heldout.cli.terminal import say
from heldout.errors import HeldoutError

OF_A_CANDIDATE = ("base", "environment", "system")
PLACES = "a folder here, run:ID[/PATH], folder:NAME, or OWNER/NAME[@REVISION] on the hub"
# What a worker loads. An optimizer's state is larger than the weights, and is of no use to it.
LOADED = (".json", ".safetensors", ".txt", ".model", ".jinja")
UNNEEDED = (".", "optimizer", "trainer_state")


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "evaluate", evaluate, "score a checkpoint against its base, or a recipe's base model"
    )
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="such as arithmetic-135m")
    add_scoring(parser)
    group = parser.add_argument_group("a checkpoint against its base")
    group.add_argument("--candidate", metavar="CHECKPOINT", help=f"an adapter or a whole model: {PLACES}")
    group.add_argument("--base", metavar="MODEL", help="in any of the same places; default: the recipe's")
    group.add_argument("--environment", metavar="E", help="a recipe, a task set or a catalog entry")
    group.add_argument("--system", metavar="TEXT", help="the system prompt of both sides")
    add_following(parser)
    parser.set_defaults(mode="evaluate")


def evaluate(args: argparse.Namespace) -> int:
    if args.candidate is None:
        if args.recipe is None or given(args, *OF_A_CANDIDATE) or args.fail_unless_improved:
            raise HeldoutError(
                "Give --candidate and --environment for a comparison, or only a recipe for its base model."
            )
        return launch(args)
    if bool(args.recipe) == bool(args.environment):
        raise HeldoutError("Name the tasks once, with --environment: a recipe, a task set or a catalog entry.")
    client = connect()
    body = given(args, "spending_limit", "time_limit", "name", "tags", "notes")
    body["environment"] = args.environment or args.recipe
    body["settings"] = given(args, "tasks", "traces", "system", "max_new_tokens")
    places = given(args, "base", "candidate")
    # Every place is judged before anything is uploaded.
    found = {name: _source(client, place) for name, place in places.items()}
    body.update({name: _uploaded(client, each) if isinstance(each, Path) else each for name, each in found.items()})
    return started(client, client.launch(body, idempotency_key=args.idempotency_key), args)


def _source(client: Client, place: str) -> Json | Path:
    kind, colon, rest = place.partition(":")
    if colon and kind == "folder":
        return {"folder": rest}
    if colon and kind == "run":
        reference, _, path = rest.partition("/")
        return {"run": find_run(client, reference)["id"], "path": path or None}
    local = Path(place).expanduser()
    if local.exists():
        return _checkpoint(local if local.is_dir() else local.parent)
    if place.startswith((".", "/", "~")) or (place.count("/") != 1 and not colon):
        raise HeldoutError(f"There is no folder {place}. A checkpoint is {PLACES}.")
    hub_id, _, revision = place.partition("@")
    return {"id": hub_id, "revision": revision or None}


def _checkpoint(folder: Path) -> Path:
    if any(path.suffix == ".safetensors" for path in _files(folder)):
        return folder
    if any(folder.glob("*model*.bin")):
        raise HeldoutError(f"{folder} holds its weights as a pickle, which can run code. Save it again as safetensors.")
    inner = sorted({str(path.parent) for path in folder.glob("*/*.safetensors")})
    hint = f" Did you mean {' or '.join(inner[-3:])}?" if inner else ""
    raise HeldoutError(f"{folder} holds no safetensors weights.{hint}")


def _files(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if path.name.endswith(LOADED) and not path.name.startswith(UNNEEDED))
    return sorted(path for path in named if path.is_file())


def _uploaded(client: Client, folder: Path) -> Json:
    files = _files(folder)
    say(f"Uploading {len(files):,} files of {folder} ({sum(path.stat().st_size for path in files):,} bytes).")
    return {"uploads": [client.upload(path)["id"] for path in files], "path": folder.resolve().name}
