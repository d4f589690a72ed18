"""`recipe`: a team's recipes, from and to files."""

from __future__ import annotations

import argparse
from pathlib import Path

from heldout.api import Client, Json
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    add_limits,
    add_placement,
    connect,
    given,
    print_json,
    print_result,
    say,
    show,
    table,
)
from heldout.cli.following import follow
from heldout.errors import ApiError, HeldoutError


def register(commands: Commands) -> None:
    group = commands.add_parser("recipe", help="list, save, export and qualify recipes", allow_abbrev=False)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_command(actions, "ls", ls, "list the team's recipes and the shipped ones")

    parser = add_command(actions, "save", save, "save a TOML or JSON file as the next version of its recipe")
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--qualify", action="store_true", help="then qualify it, and wait; exit 1 unless it passes")
    add_limits(parser)
    add_placement(parser)

    parser = add_command(actions, "export", export, "write a recipe as a file that `save` reads")
    parser.add_argument("recipe", metavar="RECIPE")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="JSON if it ends in .json; default NAME@VERSION.toml"
    )

    parser = add_command(actions, "qualify", qualify, "run a recipe's qualification, and wait; exit 1 unless it passes")
    parser.add_argument("recipe", metavar="RECIPE")
    add_limits(parser)
    add_placement(parser)


def ls(args: argparse.Namespace) -> int:
    recipes = connect().recipes()
    if args.json:
        print_json(recipes)
    else:
        rows = [(each["id"], each["model"]["id"], _tasks(each["environment"]), _state(each)) for each in recipes]
        show(*table([("RECIPE", "MODEL", "TASKS", "STATE"), *rows]))
    return Exit.OK


def save(args: argparse.Namespace) -> int:
    client = connect()
    recipe = client.save_recipe(args.file)
    recipe = client.recipe(recipe["id"], cluster=args.cluster) if args.cluster else recipe
    if args.qualify and not recipe["available"]:
        return _qualify(client, recipe, args)
    print_result(args, recipe, f"{recipe['id']}: {_state(recipe)}")
    return Exit.OK


def export(args: argparse.Namespace) -> int:
    client = connect()
    recipe = _find(client, args.recipe)
    target = args.output or Path(f"{recipe['id']}.toml")
    written = client.export_recipe(recipe["id"], target)
    print_result(args, written, written["path"])
    return Exit.OK


def qualify(args: argparse.Namespace) -> int:
    client = connect()
    return _qualify(client, _find(client, args.recipe), args)


def _qualify(client: Client, recipe: Json, args: argparse.Namespace) -> int:
    run = client.qualify(recipe["id"], **given(args, "spending_limit", "time_limit", "cluster", "nodes"))
    say(client.link(run["id"]))
    succeeded = follow(run)["status"] == "succeeded"
    recipe = client.recipe(recipe["id"], cluster=args.cluster)
    print_result(args, recipe, f"{recipe['id']}: {_state(recipe)}")
    return Exit.OK if succeeded and recipe["available"] else Exit.NOT_SUCCEEDED


def _find(client: Client, recipe_id: str) -> Json:
    try:
        return client.recipe(recipe_id)
    except ApiError as error:
        if error.status != 404:
            raise
        raise HeldoutError(f"This token's team has no recipe {recipe_id}. `heldout recipe ls` lists them.") from None


def _tasks(source: Json) -> str:
    """Task sets may share a name."""
    return f"{source['label']} {str(source['settings'].get('sha256', ''))[:12]}".strip()


def _state(recipe: Json) -> str:
    return "Available." if recipe["available"] else recipe["unavailable_reason"]
