"""`heldout harness`: installs and checks agent programs on this host. It needs no console."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from console.cli.options import Commands
from console.services.errors import ServiceError

if TYPE_CHECKING:
    from environments.harnesses.store import Installed


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "harness",
        help="install, check and list agent programs on this host",
        epilog="They are kept in $HELDOUT_HARNESSES, else in ~/.local/share/heldout/harnesses.",
    )
    parser.set_defaults(handler=_handle)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    listing = actions.add_parser("list", help="show every harness, and whether it is installed and qualified")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(action=_list)
    install = actions.add_parser("install", help="install harnesses at their pinned versions, and check them")
    install.add_argument("names", metavar="NAME", nargs="+", help="a harness, or a .toml file that defines a new one")
    install.add_argument("--no-check", action="store_true", help="only install")
    install.set_defaults(action=_install)
    check = actions.add_parser("check", help="have harnesses solve a task in a sandbox, against a scripted policy")
    check.add_argument("names", metavar="NAME", nargs="+")
    check.set_defaults(action=_check)
    for each in (install, check):
        each.add_argument("--image", help="check in Docker with this image, and not in bubblewrap")


def _handle(args: argparse.Namespace) -> int:
    from environments.harnesses.definition import HarnessError

    try:
        return int(args.action(args))
    except (HarnessError, OSError) as error:
        raise ServiceError(str(error)) from None


def _list(args: argparse.Namespace) -> int:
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _install(args: argparse.Namespace) -> int:
    from environments.harnesses.install import add_definition, install
    from environments.harnesses.store import harness_named

    harnesses = [add_definition(Path(name)) if name.endswith(".toml") else harness_named(name) for name in args.names]
    programs = []
    for harness in harnesses:
        package = harness.package
        print(f"Installing {harness.name}: {package.name} {package.version}. {harness.note}".rstrip(), flush=True)
        programs.append(install(harness))
    return 0 if args.no_check else _check_all(programs, args.image)


def _check(args: argparse.Namespace) -> int:
    from environments.harnesses.store import installed

    return _check_all([installed(name) for name in args.names], args.image)


def _check_all(programs: "list[Installed]", image: str | None) -> int:
    from environments.harnesses.check import check_harness
    from environments.harnesses.plan import SandboxKind

    kind: SandboxKind = "docker" if image else "bubblewrap"
    failures = 0
    for program in programs:
        check = check_harness(program, kind, image)
        failures += not check.passed
        result = "is qualified" if check.passed else "failed its check"
        print(f"{program.harness.name} {result} in {kind}. {check.detail}", flush=True)
    return int(failures > 0)
