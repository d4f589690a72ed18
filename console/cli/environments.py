"""`heldout environments` and `heldout harness`. Their checks need no console."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from console.cli.options import count
from console.services.folder import ServiceError
from environments.packages.archive import PACKAGE_SETTING
from heldout.cli import packages
from heldout.cli.base import Commands, add_command, print_json, show, table
from heldout.errors import HeldoutError

if TYPE_CHECKING:
    from environments.harnesses.install import Installed


def register(commands: Commands) -> None:
    group = commands.add_parser("environments", help=f"{packages.HELP}, or check one with no server")
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    packages.add_actions(actions)
    parser = add_command(actions, "check", run_check, "try right, junk and constant answers on an environment")
    parser.epilog = "Exit status: 0 sound, 1 not sound, 2 it could not be checked."
    parser.add_argument("adapter", metavar="ADAPTER", help="such as reasoning_gym")
    parser.add_argument("name", metavar="NAME", help="the environment's name in that adapter, such as chain_sum")
    parser.add_argument("--settings", metavar="JSON", type=_json_object, help="as in a recipe")
    parser.add_argument("--package", metavar="FILE", type=Path, help="a package's file, as its page downloads it")
    parser.add_argument("--grader", metavar="JSON", type=_json_object, help="as in a recipe (default: its own)")
    parser.add_argument("--inputs", metavar="D", type=Path, help="the folder that a job would have as $HELDOUT_INPUTS")
    parser.add_argument("--tasks", metavar="N", type=count, default=50, help="how many to play (default: 50)")
    parser.add_argument("--max-turns", metavar="N", type=count, default=20, help="for junk play (default: 20)")

    parser = commands.add_parser(
        "harness",
        help="install, check and list agent programs on this host",
        epilog="They are kept in $HELDOUT_HARNESSES, else in ~/.local/share/heldout/harnesses.",
    )
    parser.set_defaults(handler=_run_harness_action)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    listing = actions.add_parser("list", help="show every harness, and whether it is installed and qualified")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(action=_list_harnesses)
    install = actions.add_parser("install", help="install harnesses at their pinned versions, and check them")
    install.add_argument("names", metavar="NAME", nargs="+", help="a harness, or a .toml file that defines a new one")
    install.add_argument("--no-check", action="store_true", help="only install")
    install.add_argument("--harbor", action="store_true", help="also Harbor's library, for Docker and cloud sandboxes")
    install.set_defaults(action=_install_harnesses)
    check = actions.add_parser("check", help="have harnesses solve a task in a sandbox, against a scripted policy")
    check.add_argument("names", metavar="NAME", nargs="+")
    check.set_defaults(action=_check_harnesses)
    for each in (install, check):
        each.add_argument("--image", help="check in Docker with this image, and not in bubblewrap")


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
        if args.package:
            args.settings = (args.settings or {}) | {PACKAGE_SETTING: _built(args.package)}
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


def _built(archive: Path) -> str:
    from environments.packages.store import Store

    try:
        with archive.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise HeldoutError(f"{archive} could not be read: {error.strerror}.") from None
    Store().unpacked(archive, sha256)
    return sha256


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _run_harness_action(args: argparse.Namespace) -> int:
    from environments.harnesses.definition import HarnessError
    from environments.harnesses.sandbox import SandboxError

    try:
        return int(args.action(args))
    except (HarnessError, SandboxError, OSError) as error:
        raise ServiceError(str(error)) from None


def _list_harnesses(args: argparse.Namespace) -> int:
    from environments.harnesses.offer import local_offers

    offers = local_offers()
    if args.json:
        print(json.dumps([offer.model_dump(mode="json") for offer in offers], indent=2))
        return 0
    rows = [("NAME", "VERSION", "API", "PROMPT TOKENS", "STATE")]
    for offer in offers:
        checks = [f"{'qualified' if each.passed else 'failed'} in {kind}" for kind, each in offer.checks.items()]
        state = ", ".join(checks) or ("installed, not checked" if offer.runtime else "not installed")
        tokens = f"{offer.prompt_tokens:,}" if offer.prompt_tokens else "unknown"
        rows.append((offer.name, offer.version, offer.api, tokens, state))
    show(*table(rows))
    return 0


def _install_harnesses(args: argparse.Namespace) -> int:
    from environments.harnesses.install import add_definition, harness_named, install, install_harbor

    harnesses = [add_definition(Path(name)) if name.endswith(".toml") else harness_named(name) for name in args.names]
    programs = []
    for harness in harnesses:
        package = harness.package
        print(f"Installing {harness.name}: {package.name} {package.version}. {harness.note}".rstrip(), flush=True)
        programs.append(install(harness))
    if args.harbor or args.image:
        print("Installing Harbor's library.", flush=True)
        install_harbor()
    return 0 if args.no_check else _check_all(programs, args.image)


def _check_harnesses(args: argparse.Namespace) -> int:
    from environments.harnesses.install import installed

    return _check_all([installed(name) for name in args.names], args.image)


def _check_all(programs: "list[Installed]", image: str | None) -> int:
    from environments.harnesses.check import check_harness
    from environments.harnesses.definition import SandboxKind

    kind: SandboxKind = "docker" if image else "bubblewrap"
    failures = 0
    for program in programs:
        check = check_harness(program, kind, image)
        failures += not check.passed
        result = "is qualified" if check.passed else "failed its check"
        print(f"{program.harness.name} {result} in {kind}. {check.detail}", flush=True)
    return int(failures > 0)
