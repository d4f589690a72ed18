"""The `heldout` command where only the client is installed."""

from __future__ import annotations

import argparse

from heldout.cli import commands, tasks


def main() -> int:
    parser = argparse.ArgumentParser(prog="heldout", description="Drive a Heldout console from the command line.")
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.register(group)
    tasks.register(group)
    args = parser.parse_args()
    return args.handler(args)
