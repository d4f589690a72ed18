"""`launch`, `evaluate`, `sweep` and `reproduce`: the commands for runs of a recipe."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    add_following,
    add_labels,
    add_limits,
    add_placement,
    connect,
    find_run,
    given,
    pair,
    print_result,
    say,
    table,
)
from heldout.cli.following import UNKNOWN, follow, started, state_of
from heldout.errors import ApiError, HeldoutError

CANDIDATE_OPTIONS = ("base", "environment", "system", "attempts", "temperature")
CHECKPOINT_SOURCES = "a folder here, run:ID[/PATH], folder:NAME, endpoint:NAME, or OWNER/NAME[@REVISION] on the hub"
# What a worker loads. An optimizer's state is larger than the weights, and is of no use to it.
LOADED_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")
SKIPPED_PREFIXES = (".", "optimizer", "trainer_state")

LISTED_TASKS = 50
CELL_CHARACTERS = 48


def register(commands: Commands) -> None:
    parser = add_command(commands, "launch", launch, "train with a recipe, and compare the result with its base model")
    parser.add_argument("recipe", metavar="RECIPE", help="such as arithmetic-135m")
    _add_scoring(parser)
    parser.add_argument("--steps", metavar="N", type=int, help="training steps")
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--seeds", metavar="N", type=int, help="train this many times, with different seeds")
    parser.add_argument("--random-rewards", action="store_true", default=None, help="add a control run")
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="NAME=VALUES",
        type=pair,
        action="append",
        help="an open trainer setting; several values, as in learning_rate=1e-4,3e-4, make a sweep",
    )
    parser.add_argument("--validation-tasks", metavar="N", type=int, help="on which a sweep chooses its winner")
    parser.add_argument("--review", action="store_true", help="show its cost and whether it fits, and launch nothing")
    add_following(parser)
    parser.set_defaults(mode="train_and_compare")

    parser = add_command(
        commands, "evaluate", evaluate, "score a checkpoint against its base, or a recipe's base model"
    )
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="such as arithmetic-135m")
    _add_scoring(parser)
    group = parser.add_argument_group("a checkpoint against its base")
    group.add_argument("--candidate", metavar="CHECKPOINT", help=f"an adapter or a whole model: {CHECKPOINT_SOURCES}")
    group.add_argument("--base", metavar="MODEL", help="in any of the same places; default: the recipe's")
    group.add_argument(
        "--environment", metavar="E", action="append", help="a recipe, a task set or a catalog entry; may be repeated"
    )
    group.add_argument("--attempts", metavar="K", type=int, help="at each task, for avg@K and pass@K")
    group.add_argument("--temperature", metavar="T", type=float, help="default: 0, or 0.6 for several attempts")
    group.add_argument("--system", metavar="TEXT", help="the system prompt of both sides")
    add_following(parser)
    parser.set_defaults(mode="evaluate")

    parser = add_command(commands, "sweep", sweep, "show a sweep's arms and its winner, or stop it")
    parser.add_argument("sweep", metavar="SWEEP", help="its link, or the id that `launch` gave")
    parser.add_argument("--stop", action="store_true", help="stop all its runs")

    parser = add_command(commands, "reproduce", reproduce, "run a bundle's recipe again, and compare task by task")
    parser.add_argument("bundle", metavar="BUNDLE", type=Path, help="a zip made by `heldout export`")
    add_limits(parser)
    parser.add_argument("--fail-unless-same", action="store_true", help="exit 5 unless every task's outcome agrees")


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", metavar="N", type=int, help="held-out tasks")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="for one reply, in place of the recipe's limit")
    parser.add_argument("--no-traces", dest="traces", action="store_false", default=None, help="keep no transcripts")
    add_limits(parser)
    add_placement(parser)
    add_labels(parser)


def launch(args: argparse.Namespace) -> int:
    body = given(args, "recipe", "mode", "spending_limit", "time_limit", "cluster", "nodes", "name", "tags", "notes")
    body["settings"] = given(args, "tasks", "steps", "seed", "traces", "max_new_tokens", "validation_tasks")
    client = connect()
    if overrides := getattr(args, "overrides", None):
        body["settings"]["overrides"] = _overrides(client, args.recipe, overrides)
    body["controls"] = given(args, "seeds", "random_rewards")
    if getattr(args, "review", False):
        return _review(client.preview(body), args)
    return started(client, client.launch(body, idempotency_key=args.idempotency_key), args)


def _review(review: Json, args: argparse.Namespace) -> int:
    memory, estimate = review["memory"] or {}, review["estimate"]
    cost = f"About {estimate['seconds'] / 60:,.1f} minutes and ${estimate['cost']}." if estimate else None
    blockers = [f"Blocked: {blocker['message']}" for blocker in review["blockers"]]
    print_result(args, review, *filter(None, (cost, memory.get("summary"), *review["notes"], *blockers)))
    return Exit.REFUSED if blockers or memory.get("fits") is False else Exit.OK


def _overrides(client: Client, recipe_id: str, pairs: list[tuple[str, str]]) -> dict[str, list[Any]]:
    typed = {name.strip().replace("-", "_"): text for name, text in pairs}
    if len(typed) < len(pairs):
        raise HeldoutError("Give each setting once, with commas between its values.")
    for name, text in typed.items():
        if re.search(r"(?<![0-9.e-])[0-9]+,[0-9]+(?![0-9.e])", text) and _takes_decimals(client, recipe_id, name):
            raise HeldoutError(f"{text!r} is ambiguous: write each value with a point, as in 0.5,1.0")
    return {name: _values(text) for name, text in typed.items()}


def _takes_decimals(client: Client, recipe_id: str, name: str) -> bool:
    try:
        return not isinstance(client.recipe(recipe_id)["trainer"].get(name), int)
    except ApiError as error:
        if error.status != 404:
            raise
        # The launch is then refused, with the recipes that there are.
        return False


def _values(text: str) -> list[Any]:
    words = re.split(r"[,\s]+", text.strip().lower())
    if all(word.isidentifier() for word in words):
        return [{"true": True, "false": False}.get(word, word) for word in words]
    try:
        return [int(word) if word.isdecimal() else float(word) for word in words]
    except ValueError:
        raise HeldoutError(f"{text!r} must be a number or a word, or several with commas between them") from None


def evaluate(args: argparse.Namespace) -> int:
    if args.candidate is None:
        if args.recipe is None or given(args, *CANDIDATE_OPTIONS) or args.fail_unless_improved:
            raise HeldoutError(
                "Give --candidate and --environment for a comparison, or only a recipe for its base model."
            )
        return launch(args)
    if bool(args.recipe) == bool(args.environment):
        raise HeldoutError("Name the tasks once, with --environment: a recipe, a task set or a catalog entry.")
    client = connect()
    body = given(args, "spending_limit", "time_limit", "cluster", "nodes", "name", "tags", "notes")
    names = args.environment or [args.recipe]
    body["environment"] = names if len(names) > 1 else names[0]
    body["settings"] = given(args, "tasks", "traces", "system", "max_new_tokens", "attempts", "temperature")
    places = given(args, "base", "candidate")
    # Every place is checked before anything is uploaded.
    found = {name: _source(client, place) for name, place in places.items()}
    body.update({name: _uploaded(client, each) if isinstance(each, Path) else each for name, each in found.items()})
    return started(client, client.launch(body, idempotency_key=args.idempotency_key), args)


def _source(client: Client, place: str) -> Json | Path:
    kind, colon, rest = place.partition(":")
    if colon and kind in ("folder", "endpoint"):
        return {kind: rest}
    if colon and kind == "run":
        reference, _, path = rest.partition("/")
        return {"run": find_run(client, reference)["id"], "path": path or None}
    local = Path(place).expanduser()
    if local.exists():
        return _checkpoint(local if local.is_dir() else local.parent)
    if place.startswith((".", "/", "~")) or (place.count("/") != 1 and not colon):
        raise HeldoutError(f"There is no folder {place}. A checkpoint is {CHECKPOINT_SOURCES}.")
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
    named = (
        path
        for path in folder.iterdir()
        if path.name.endswith(LOADED_SUFFIXES) and not path.name.startswith(SKIPPED_PREFIXES)
    )
    return sorted(path for path in named if path.is_file())


def _uploaded(client: Client, folder: Path) -> Json:
    files = _files(folder)
    say(f"Uploading {len(files):,} files of {folder} ({sum(path.stat().st_size for path in files):,} bytes).")
    return {"uploads": [client.upload(path)["id"] for path in files], "path": folder.resolve().name}


def sweep(args: argparse.Namespace) -> int:
    client = connect()
    sweep_id = find_run(client, args.sweep)["id"]
    found = client.stop_sweep(sweep_id) if args.stop else client.sweep(sweep_id)
    print_result(args, found, *_describe_sweep(found))
    return Exit.OK


def _describe_sweep(found: Json) -> list[str]:
    cost = f"${found['cost']} of ${found['spending_limit']}"
    facts = [("Sweep", found["name"]), ("Status", found["status"]), ("Cost", cost)]
    if found["decision"]:
        facts.append(("Winner" if found["chosen"] else "No winner", found["decision"]))
    heading = ("RUN", "", *(name.upper() for name in found["varied"]), "STATUS", "VALIDATION", "ERRORS")
    rows = [_arm_row(found, arm) for arm in (found["baseline"], *found["arms"])]
    return [*table(facts), "", *table([heading, *rows])]


def _arm_row(found: Json, arm: Json) -> tuple[object, ...]:
    role = "baseline" if arm is found["baseline"] else "winner" if arm["run"] == found["chosen"] else "arm"
    values, score = (arm["overrides"].get(name, UNKNOWN) for name in found["varied"]), arm["validation"]
    if score is None:
        return arm["run"][:8], role, *values, arm["status"], UNKNOWN, UNKNOWN
    passed = f"{score['passed']:,}/{score['passed'] + score['failed']:,}"
    return arm["run"][:8], role, *values, arm["status"], passed, score["errors"]


def reproduce(args: argparse.Namespace) -> int:
    client = connect()
    original = client.send("POST", "imports/", args.bundle, "application/zip")
    limits = given(args, "spending_limit", "time_limit")
    run = client.post(f"runs/{original['id']}/reproduce/", limits, idempotency_key=args.idempotency_key)
    say(client.link(run["id"]))
    run = follow(run)
    succeeded = run["status"] == "succeeded"
    agreement = client.get(f"runs/{run['id']}/agreement/", **{"with": original["id"]}) if succeeded else None
    print_result(
        args,
        {**run, "original": original["id"], "agreement": agreement},
        *(_agreement_report(agreement) if agreement else [state_of(run)]),
    )
    if agreement is None:
        return Exit.NOT_SUCCEEDED
    return Exit.DISAGREES if args.fail_unless_same and not _same(agreement) else Exit.OK


def _same(agreement: Json) -> bool:
    phases = agreement["phases"].values()
    differing = sum(each["shared"] - each["same_outcome"] + each["only_run"] + each["only_other"] for each in phases)
    return any(each["shared"] for each in phases) and not differing


def _agreement_report(agreement: Json) -> list[str]:
    columns = ("shared", "same_outcome", "same_reply", "only_other", "only_run")
    heading = ("PHASE", "SHARED TASKS", "SAME OUTCOME", "SAME REPLY", "ONLY IN BUNDLE", "ONLY HERE")
    phases = [(name, *(_cell(counts[column]) for column in columns)) for name, counts in agreement["phases"].items()]
    lines = ["The verdict is {run} here, and {other} in the bundle.".format(**agreement["verdicts"]), ""]
    lines += table([heading, *phases])
    if differing := [task for task in agreement["tasks"] if not task["agrees"]]:
        lines += ["", *table([("PHASE", "TASK", "IN THE BUNDLE", "HERE"), *map(_task_row, differing[:LISTED_TASKS])])]
    if len(differing) > LISTED_TASKS:
        lines.append(f"{len(differing) - LISTED_TASKS:,} more tasks differ. --json lists them all.")
    return lines


def _task_row(task: Json) -> tuple[str, ...]:
    return task["phase"], _cell(task["task"] or task["task_id"]), _result(task["other"]), _result(task["run"])


def _result(result: Json) -> str:
    return f"score {result['score']:g}, answer {_cell(result['answer'])}"


def _cell(value: object) -> str:
    text = UNKNOWN if value is None else " ".join(str(value).split())
    return text if len(text) <= CELL_CHARACTERS else text[: CELL_CHARACTERS - 3] + "..."
