"""`heldout environments`. It needs no server."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from console.cli.options import count
from heldout.cli.frame import add_command
from heldout.cli.terminal import print_json, show
from heldout.errors import HeldoutError

if TYPE_CHECKING:
    from console.cli.options import Commands


def register(commands: "Commands") -> None:
    group = commands.add_parser("environments", help="check an environment, with no server")
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser = add_command(actions, "check", run_check, "try right, junk and constant answers on an environment")
    parser.epilog = "Exit status: 0 sound, 1 not sound, 2 it could not be checked."
    parser.add_argument("adapter", metavar="ADAPTER", help="such as reasoning_gym")
    parser.add_argument("name", metavar="NAME", help="the environment's name in that adapter, such as chain_sum")
    parser.add_argument("--settings", metavar="JSON", type=_json_object, help="as in a recipe")
    parser.add_argument("--grader", metavar="JSON", type=_json_object, help="as in a recipe (default: its own)")
    parser.add_argument("--inputs", metavar="D", type=Path, help="the folder that a job would have as $HELDOUT_INPUTS")
    parser.add_argument("--tasks", metavar="N", type=count, default=50, help="how many to play (default: 50)")
    parser.add_argument("--max-turns", metavar="N", type=count, default=20, help="for junk play (default: 20)")


def run_check(args: argparse.Namespace) -> int:
    from environments.adapters.registry import source_problem
    from environments.check import check_environment
    from environments.episodes import EnvironmentFailure
    from environments.graders.spec import GraderSpec
    from environments.host.client import HostedEnvironment
    from teams.refusals import Refused
    from teams.validation import validated

    try:
        grader = args.grader and validated(GraderSpec, args.grader).model_dump(mode="json")
        inputs = args.inputs and args.inputs.resolve()
        with HostedEnvironment(args.adapter, args.name, args.settings, grader, inputs=inputs) as hosted:
            report = check_environment(hosted, sample=args.tasks, max_turns=args.max_turns)
    except Refused as refusal:
        raise HeldoutError(f"--grader: {refusal.message}") from None
    except EnvironmentFailure as failure:
        raise HeldoutError(str(failure)) from None
    problem = report.problem or source_problem(args.adapter, args.name, args.settings or {})
    if args.json:
        print_json({"sound": problem is None, "problem": problem, **report.model_dump()})
    else:
        show(*(f"{each.result:<8}{each.name}. {each.detail}" for each in report.findings))
        show("", f"NOT SOUND. {problem}" if problem else "Sound.")
    return 1 if problem else 0


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value
