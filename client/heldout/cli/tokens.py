"""`token`: list, create and revoke API tokens."""

from __future__ import annotations

import argparse

from heldout.api import Json
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    connect,
    local_time,
    positive,
    print_json,
    print_result,
    say,
    show,
    table,
)
from heldout.errors import HeldoutError


def register(commands: Commands) -> None:
    group = commands.add_parser("token", help="list, create and revoke API tokens", allow_abbrev=False)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_command(actions, "ls", ls, "list your tokens in this team; an owner sees everyone's")

    parser = add_command(actions, "create", create, "print a new token, which is not shown again")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--days", metavar="N", type=lifetime, default=argparse.SUPPRESS, help="or never; default: 90")

    parser = add_command(actions, "revoke", revoke, "end a token at once")
    parser.add_argument("token", metavar="TOKEN", help="its name, prefix or id")


def lifetime(text: str) -> int | None:
    return None if text == "never" else positive(text)


def ls(args: argparse.Namespace) -> int:
    tokens = list(connect().rows("tokens/"))
    if args.json:
        print_json(tokens)
    else:
        rows = [
            (each["prefix"], each["username"], _when(each["last_used_at"]), _expiry(each), each["name"])
            for each in tokens
        ]
        show(*table([("PREFIX", "USER", "LAST USED", "EXPIRES", "NAME"), *rows]))
    return Exit.OK


def create(args: argparse.Namespace) -> int:
    token = connect().post("tokens/", {name: getattr(args, name) for name in ("name", "days") if name in args})
    if args.json:
        print_json(token)
    else:
        say(f"Expires: {_expiry(token)}. It is not shown again.")
        show(token["token"])
    return Exit.OK


def revoke(args: argparse.Namespace) -> int:
    client = connect()
    found = [each for each in client.rows("tokens/") if args.token in (each["id"], each["prefix"], each["name"])]
    if len(found) != 1:
        cause = "More than one token has that name" if found else "There is no such token"
        raise HeldoutError(f"{cause}. Give a prefix from `heldout token ls`.")
    client.delete(f"tokens/{found[0]['id']}/")
    print_result(args, found[0], f"Revoked {found[0]['name']}.")
    return Exit.OK


def _expiry(token: Json) -> str:
    return "expired" if token["expired"] else _when(token["expires_at"])


def _when(moment: str | None) -> str:
    return local_time(moment) if moment else "never"
