from __future__ import annotations

import argparse

from heldout.cli import files, harbor, here, launch, recipes, run, runs, tasks, tokens
from heldout.cli.base import Commands


# MERGED commands.py:
def register(commands: Commands) -> None:
    for module in (launch, run, here, runs, files, harbor, recipes, tokens):
        module.register(commands)


# MERGED main.py: The `heldout` command where only the client is installed.
def main() -> int:
    parser = argparse.ArgumentParser(prog="heldout", description="Drive a Heldout console from the command line.")
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    register(group)
    tasks.register(group)
    args = parser.parse_args()
    return args.handler(args)
