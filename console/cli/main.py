"""The `heldout` command. Each command imports what it needs when it runs, so that clients start without Django."""

import argparse
import sys

from console.cli import (
    adduser,
    backup,
    demo,
    doctor,
    environments,
    grade,
    harness,
    prune,
    restart,
    tasks,
    up,
    verify,
    worker,
)
from console.services.errors import ServiceError
from heldout.cli import commands as client


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="heldout", description="Reinforcement learning on language models, with evidence of improvement."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        demo,
        up,
        restart,
        worker,
        doctor,
        backup,
        prune,
        harness,
        adduser,
        environments,
        tasks,
        grade,
        verify,
        client,
    ):
        module.register(commands)
    args = parser.parse_args()
    try:
        return args.handler(args)
    except ServiceError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
