"""The `heldout` command. Each command imports what it needs when it runs, so that clients start without Django."""

import argparse
import sys

from console.cli import demo, environments, grade, operations, serve, tasks, verify
from console.services.folder import ServiceError
from heldout.cli import main as client


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="heldout", description="Reinforcement learning on language models, with evidence of improvement."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, serve, operations, environments, tasks, grade, verify, client):
        module.register(commands)
    args = parser.parse_args()
    try:
        return args.handler(args)
    except ServiceError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
