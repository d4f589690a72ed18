"""`sweep`: the table of a launch that gave a setting several values."""

from __future__ import annotations

import argparse
import re
from urllib.parse import quote

from heldout.api import Client, Json
from heldout.cli.frame import Commands, Exit, add_command, connect, find_run
from heldout.cli.summary import UNKNOWN
from heldout.cli.terminal import print_json, show, table
from heldout.errors import ApiError, HeldoutError


def register(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep, "show a sweep's arms and its winner, or stop it")
    parser.add_argument("sweep", metavar="SWEEP", help="its link, or the id that `launch` gave")
    parser.add_argument("--stop", action="store_true", help="stop all its runs")


def overrides_of(client: Client, recipe_id: str, given: list[tuple[str, str]]) -> dict[str, list[float]]:
    typed = {name.strip().replace("-", "_"): text for name, text in given}
    if len(typed) < len(given):
        raise HeldoutError("Give each setting once, with commas between its values.")
    for name, text in typed.items():
        if re.search(r"(?<![0-9.e-])[0-9]+,[0-9]+(?![0-9.e])", text) and _takes_decimals(client, recipe_id, name):
            raise HeldoutError(f"{text!r} is ambiguous: write each value with a point, as in 0.5,1.0")
    return {name: _numbers(text) for name, text in typed.items()}


def _takes_decimals(client: Client, recipe_id: str, name: str) -> bool:
    try:
        return not isinstance(client.get(f"recipes/{quote(recipe_id, safe='@')}/")["trainer"].get(name), int)
    except ApiError as error:
        if error.status != 404:
            raise
        # The launch is then refused, with the recipes that there are.
        return False


def _numbers(text: str) -> list[float]:
    try:
        return [int(value) if value.isdecimal() else float(value) for value in re.split(r"[,\s]+", text.strip())]
    except ValueError:
        raise HeldoutError(f"{text!r} must be a number, or several with commas between them") from None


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
