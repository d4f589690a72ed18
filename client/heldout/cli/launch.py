"""`launch`: a run of a recipe."""

from __future__ import annotations

import argparse

from heldout.cli.following import started
from heldout.cli.frame import Commands, add_command, connect
from heldout.cli.options import add_following, add_labels, add_limits, given, pair
from heldout.cli.sweeps import overrides_of


def register(commands: Commands) -> None:
    parser = add_command(commands, "launch", launch, "train with a recipe, and compare the result with its base model")
    parser.add_argument("recipe", metavar="RECIPE", help="such as arithmetic-135m")
    add_scoring(parser)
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
    add_following(parser)
    parser.set_defaults(mode="train_and_compare")


def add_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", metavar="N", type=int, help="held-out tasks")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="for one reply, in place of the recipe's limit")
    parser.add_argument("--no-traces", dest="traces", action="store_false", default=None, help="keep no transcripts")
    add_limits(parser)
    add_labels(parser)


def launch(args: argparse.Namespace) -> int:
    body = given(args, "recipe", "mode", "spending_limit", "time_limit", "name", "tags", "notes")
    body["settings"] = given(args, "tasks", "steps", "seed", "traces", "max_new_tokens", "validation_tasks")
    client = connect()
    if overrides := getattr(args, "overrides", None):
        body["settings"]["overrides"] = overrides_of(client, args.recipe, overrides)
    body["controls"] = given(args, "seeds", "random_rewards")
    return started(client, client.launch(body, idempotency_key=args.idempotency_key), args)
