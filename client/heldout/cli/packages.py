"""`environments`: install, list and remove the team's packages."""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path

from heldout.api import Client, Json
from heldout.api.external import zip_files
from heldout.cli.base import Commands, Exit, add_command, add_limits, connect, given, print_json, say, show, table
from heldout.cli.following import follow
from heldout.cli.packing import add_include, pack
from heldout.errors import HeldoutError

HELP = "install environments of other frameworks"


def register(commands: Commands) -> None:
    add_actions(commands.add_parser("environments", help=HELP).add_subparsers(metavar="COMMAND", required=True))


def add_actions(actions: Commands) -> None:
    parser = add_command(actions, "install", install, "give an environment's libraries a Python environment of its own")
    parser.add_argument(
        "source", metavar="SOURCE", help="a requirement, owner/name on the Environments Hub, a git URL, folder or file"
    )
    parser.add_argument("--with", dest="more", metavar="REQUIREMENT", action="append", help="install this too")
    parser.add_argument("--python", metavar="3.N", help="default: the first that the libraries accept")
    parser.add_argument("--index", dest="indexes", metavar="URL", action="append", help="a further package index")
    parser.add_argument("--name", help="what the package is called")
    parser.add_argument("--ref", dest="git_ref", metavar="REF", help="a branch, tag or commit")
    parser.add_argument("--path", metavar="FOLDER", help="install only this folder of the source")
    parser.add_argument("--private", action="store_true", default=None, help="send the secret GIT_TOKEN to the host")
    add_include(parser)
    add_limits(parser)

    add_command(actions, "list", list_packages, "show the team's packages")

    parser = add_command(actions, "remove", remove, "delete a package")
    parser.add_argument("package", metavar="PACKAGE", help="its name, its id or the start of its hash")
    parser.add_argument("--force", action="store_true", help="although ended runs used it")


def install(args: argparse.Namespace) -> int:
    client = connect()
    source = _source(client, args)
    body = given(args, "python", "indexes", "name", "path", "private", "spending_limit", "time_limit")
    body |= {"source": source, "requirements": [*([] if source else [args.source]), *(args.more or ())]}
    run_id = client.post("package-installs/", body, idempotency_key=args.idempotency_key)["run"]
    say(client.link(run_id))
    follow(client.run(run_id))
    try:
        package = client.wait_for_package(run_id)
    except HeldoutError as failure:
        say(str(failure))
        return Exit.NOT_SUCCEEDED
    if args.json:
        print_json(package)
        return Exit.OK
    show(f"{package['name']} is installed for Python {package['python']}, as {package['sha256'][:12]}. In a recipe:")
    for adapter, names in package["environments"].items():
        show("", "[environment]", f'adapter = "{adapter}"', f'name = "{names[0] if names else "NAME"}"')
        if len(names) > 1:
            show(f"# Or: {', '.join(names[1:20])}{', …' * (len(names) > 20)}")
    return Exit.OK


def _source(client: Client, args: argparse.Namespace) -> Json | None:
    if re.match(r"(?!git\+)\w+://|\w[\w.-]*@[\w.-]+:", args.source):
        return {"git_url": args.source, **given(args, "git_ref")}
    if args.git_ref:
        raise HeldoutError("--ref goes with a git URL.")
    path = Path(args.source)
    if not path.exists():
        if args.source.startswith((".", "/")) or args.source.endswith((".py", ".zip", ".tar")):
            raise HeldoutError(f"There is no file or folder {args.source}.")
        return None
    if not re.search(r"[./]", args.source):
        say(f"Installing the folder {path.resolve()}. For the index's package of that name, add a version to it.")
    if path.is_file() and path.suffix != ".py":
        return {"upload": client.upload(path)["id"]}
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, f"{path.resolve().stem}.zip")
        if path.is_file():
            zip_files({path.name: path}, archive)
        else:
            pack(path, archive, args.include or ())
        return {"upload": client.upload(archive)["id"]}


def list_packages(args: argparse.Namespace) -> int:
    packages = connect().packages()
    if args.json:
        print_json({"results": packages})
        return Exit.OK
    rows = [(each["name"], each["sha256"][:12], each["python"], ", ".join(each["environments"])) for each in packages]
    show(*(table([("NAME", "SHA-256", "PYTHON", "ADAPTERS"), *rows]) if rows else ["The team has no packages."]))
    return Exit.OK


def remove(args: argparse.Namespace) -> int:
    client, named = connect(), args.package
    found = [
        each
        for each in client.packages()
        if named in (each["name"], each["id"]) or (len(named) > 3 and each["sha256"].startswith(named))
    ]
    if len(found) != 1:
        hashes = ", ".join(each["sha256"][:12] for each in found)
        raise HeldoutError(
            f"Several have that name. Choose one: {hashes}." if found else f"There is no package {named}."
        )
    client.delete(f"packages/{found[0]['id']}/", force=args.force)
    if args.json:
        print_json(found[0])
    else:
        show(f"{found[0]['name']} was deleted.")
    return Exit.OK
