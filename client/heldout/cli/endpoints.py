"""`endpoint`: list, add and delete the team's OpenAI-compatible servers."""

from __future__ import annotations

import argparse
import sys
from urllib.parse import quote

from heldout.cli.base import Commands, Exit, add_command, connect, given, print_json, print_result, show, table


def register(commands: Commands) -> None:
    group = commands.add_parser("endpoint", help="list, add and delete OpenAI-compatible servers", allow_abbrev=False)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_command(actions, "ls", ls, "list the team's endpoints")

    parser = add_command(actions, "add", add, "add a server, which is then the model endpoint:NAME")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("url", metavar="URL", help="such as https://host/v1")
    parser.add_argument("--model", required=True, help="as the server names it")
    parser.add_argument("--secret", metavar="NAME", help="the team's secret that holds its key, or - to read the key")
    for side in ("input", "output"):
        parser.add_argument(f"--{side}-price", required=True, metavar="DOLLARS", help="for a million tokens")

    parser = add_command(actions, "delete", delete, "delete an endpoint")
    parser.add_argument("name", metavar="NAME")


def ls(args: argparse.Namespace) -> int:
    endpoints = list(connect().rows("endpoints/"))
    if args.json:
        print_json(endpoints)
    else:
        rows = [(e["name"], f"${e['input_price']}", f"${e['output_price']}", e["model"], e["url"]) for e in endpoints]
        show(*table([("NAME", "INPUT", "OUTPUT", "MODEL", "URL"), *rows]))
    return Exit.OK


def add(args: argparse.Namespace) -> int:
    fields = given(args, "name", "url", "model", "secret", "input_price", "output_price")
    if args.secret == "-":
        fields["secret"] = sys.stdin.readline()
    print_result(args, connect().add_endpoint(**fields), f"Added endpoint:{args.name}.")
    return Exit.OK


def delete(args: argparse.Namespace) -> int:
    connect().delete(f"endpoints/{quote(args.name, safe='')}/")
    print_result(args, {"name": args.name}, f"Deleted endpoint:{args.name}.")
    return Exit.OK
