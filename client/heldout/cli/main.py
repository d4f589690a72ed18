"""The `heldout` command where only the client is installed."""

from __future__ import annotations

import argparse

from heldout.cli import (
    capacity,
    endpoints,
    eval_logs,
    files,
    harbor,
    launch,
    packages,
    recipes,
    run,
    runs,
    sync,
    tasks,
    tokens,
)
from heldout.cli.base import Commands


def register(commands: Commands) -> None:
    for module in (launch, run, sync, runs, files, eval_logs, harbor, recipes, endpoints, capacity, tokens):
        module.register(commands)


def main() -> int:
    parser = argparse.ArgumentParser(prog="heldout", description="Drive a Heldout console from the command line.")
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    register(group)
    tasks.register(group)
    packages.register(group)
    args = parser.parse_args()
    return args.handler(args)
