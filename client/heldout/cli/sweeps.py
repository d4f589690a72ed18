"""`sweep`: the table of a launch that gave a setting several values."""

from __future__ import annotations

import argparse
import re

from heldout.api import Json
from heldout.cli.frame import Commands, Exit, add_command, connect, find_run
from heldout.cli.options import pair
from heldout.cli.summary import UNKNOWN
from heldout.cli.terminal import print_json, show, table
from heldout.errors import HeldoutError

_WHOLE = ("lora_rank", "lora_alpha", "prompts_per_step", "samples_per_prompt")


def register(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep, "show a sweep's arms and its winner, or stop it")
    parser.add_argument("sweep", metavar="SWEEP", help="its link, or the id that `launch` gave")
    parser.add_argument("--stop", action="store_true", help="stop all its runs")


def override(text: str) -> tuple[str, list[float]]:
    name, typed = pair(text)
    name = name.strip().replace("-", "_")
    if name not in _WHOLE and re.search(r"(?<![0-9.e-])[0-9]+,[0-9]+(?![0-9.e])", typed):
        raise argparse.ArgumentTypeError(f"{typed!r} is ambiguous: write each value with a point, as in 0.5,1.0")
    try:
        return name, [int(value) if value.isdecimal() else float(value) for value in re.split(r"[,\s]+", typed.strip())]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{typed!r} must be a number, or several with commas between them") from None


def overrides_of(given: list[tuple[str, list[float]]]) -> dict[str, list[float]]:
    if len(dict(given)) < len(given):
        raise HeldoutError("Give each setting once, with commas between its values.")
    return dict(given)


def sweep(args: argparse.Namespace) -> int:
    client = connect()
    path = f"sweeps/{find_run(client, args.sweep)['id']}/"
    found = client.post(f"{path}stop/") if args.stop else client.get(path)
    if args.json:
        print_json(found)
    else:
        show(*describe_sweep(found))
    return Exit.OK


def describe_sweep(found: Json) -> list[str]:
    cost = f"${found['cost']} of ${found['spending_limit']}"
    facts = [("Sweep", found["name"]), ("Status", found["status"]), ("Cost", cost)]
    if found["decision"]:
        facts.append(("Winner" if found["chosen"] else "No winner", found["decision"]))
    heading = ("RUN", "", *(name.upper() for name in found["varied"]), "STATUS", "VALIDATION", "ERRORS")
    rows = [_row(found, arm) for arm in (found["baseline"], *found["arms"])]
    return [*table(facts), "", *table([heading, *rows])]


def _row(found: Json, arm: Json) -> tuple[object, ...]:
    role = "baseline" if arm is found["baseline"] else "winner" if arm["run"] == found["chosen"] else "arm"
    values, score = (arm["overrides"].get(name, UNKNOWN) for name in found["varied"]), arm["validation"]
    if score is None:
        return arm["run"][:8], role, *values, arm["status"], UNKNOWN, UNKNOWN
    passed = f"{score['passed']:,}/{score['passed'] + score['failed']:,}"
    return arm["run"][:8], role, *values, arm["status"], passed, score["errors"]
