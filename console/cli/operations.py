"""The operator's commands: `adduser`, `backup`, `restore`, `doctor` and `prune`."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from console.cli.options import add_data_dir, days
from console.services.folder import DataFolder, ServiceError
from heldout.cli.base import Commands
from heldout.cli.tokens import lifetime

if TYPE_CHECKING:
    from console.backups.layout import Contents
    from runs.actions.evidence.pruning import Part

FILES_MISSING = 3


def register(commands: Commands) -> None:
    parser = commands.add_parser("adduser", help="put a user in a team, and print a sign-in link and an API token")
    parser.add_argument("name", metavar="NAME", help="alone, it lets a user back in and changes nothing else")
    parser.add_argument("--team", metavar="T", help="created if it does not exist; default: the user's first")
    parser.add_argument("--role", choices=["owner", "member", "viewer"], help="default: the user's present one")
    parser.add_argument("--new-team", action="store_true", help="create T even if a renamed team once had that name")
    parser.add_argument(
        "--token-days", metavar="N", type=lifetime, default=argparse.SUPPRESS, help="or never; default: 90"
    )
    add_data_dir(parser)
    parser.set_defaults(handler=adduser)

    _add_backup_command(commands, backup, "copy a console, running or not, into a new folder", "must not exist yet")
    _add_backup_command(
        commands, restore, "make a new console from a backup", "as `heldout backup` made it"
    ).add_argument(
        "--start-queued", action="store_true", help="run what was queued: only if the original has not run since"
    )

    parser = commands.add_parser(
        "doctor", help="check a console or a worker's host, and say what to fix", epilog="Exit status: 1 on a failure."
    )
    add_data_dir(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(handler=doctor)

    parser = commands.add_parser(
        "prune",
        help="remove old runs' logs or traces, keeping their hashes and verdicts",
        epilog="A run with the tag `keep` is spared.",
    )
    for part in ("logs", "traces"):
        parser.add_argument(f"--{part}", metavar="DAYS", type=days, help="of runs sealed at least this long ago")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")
    add_data_dir(parser)
    parser.set_defaults(handler=prune)


def adduser(args: argparse.Namespace) -> int:
    from console.services.database import load_django, migrate, running_database

    folder = DataFolder.locate(args.data_dir)
    with running_database(folder):
        load_django(folder)
        migrate()
        _add_user(args)
    return 0


def _add_user(args: argparse.Namespace) -> None:
    from django.db import transaction

    from console.services.access import sign_in_link
    from teams.actions.credentials import DEFAULT_DAYS, create_token
    from teams.actions.teams import add_user
    from teams.models import Role
    from teams.refusals import Refused

    try:
        with transaction.atomic():
            member, notes = add_user(args.name, args.team, args.role and Role(args.role), new_team=args.new_team)
            token, key = create_token(member, "adduser", getattr(args, "token_days", DEFAULT_DAYS))
    except Refused as refusal:
        raise ServiceError(refusal.message) from None
    print(*notes, f"{member.user.username} has the {member.role} role in {member.team.name}.", sep="\n")
    print(f"This link signs them in, once:\n{sign_in_link(member)}")
    expiry = f"expires on {token.expires_at:%Y-%m-%d}" if token.expires_at else "never expires"
    print(f"Their API token, which {expiry} and is not shown again:\n{key}")


def _add_backup_command(
    commands: Commands, handler: Callable[[argparse.Namespace], int], purpose: str, folder: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(handler.__name__, help=purpose)
    parser.add_argument("folder", metavar="FOLDER", type=lambda text: Path(text).expanduser().resolve(), help=folder)
    add_data_dir(parser)
    parser.set_defaults(handler=handler)
    return parser


def backup(args: argparse.Namespace) -> int:
    from console.services.database import opened_console, reporting_errors

    with reporting_errors("backup"), opened_console(DataFolder.locate(args.data_dir)):
        from console.backups.copying import take_backup

        contents = take_backup(args.folder)
    print(f"Backed up {_described(contents)} to {args.folder}. It holds the secret key, so keep it private.")
    return _report_missing(contents)


def restore(args: argparse.Namespace) -> int:
    from console.backups.layout import Backup
    from console.services.database import connect, load_django, reporting_errors, running_database

    folder, source = DataFolder.locate(args.data_dir), Backup(args.folder)
    with reporting_errors("restore"):
        contents = source.checked()
        _adopt_key(folder, source.secret_key())
        folder.prepare()
        with running_database(folder):
            load_django(folder)
            connect()

            from console.backups.copying import restore_backup

            restore_backup(source, contents, folder, start_queued=args.start_queued)
    print(f"Restored {_described(contents)}. Start the console with `heldout up --data-dir {folder.path}`.")
    if contents.unfinished_runs:
        queued = "will start" if args.start_queued else "are lost too, so that none runs twice"
        print(f"{contents.unfinished_runs} had not ended. Running jobs will be lost; queued runs {queued}.")
    return _report_missing(contents)


def _adopt_key(folder: DataFolder, key: str) -> None:
    """Only for this process, until the restore is known to overwrite nothing."""
    if os.environ.get("HELDOUT_SECRET_KEY", key) not in (key, ""):
        raise ServiceError(
            "HELDOUT_SECRET_KEY is not the backup's key; unset it, or set it to the backup's secret_key."
        )
    if (folder.read("secret_key") or "").strip() not in (key.strip(), ""):
        raise ServiceError(
            f"{folder.path} holds another console, and a restore never overwrites; name a new --data-dir."
        )
    os.environ["HELDOUT_SECRET_KEY"] = key


def _described(contents: "Contents") -> str:
    return f"{contents.runs:,} run{'s' * (contents.runs != 1)} as of {contents.taken_at:%Y-%m-%d %H:%M:%S} UTC"


def _report_missing(contents: "Contents") -> int:
    if not contents.missing:
        return 0
    print(f"The storage had lost {len(contents.missing):,} of its files; backup.json lists them.", file=sys.stderr)
    return FILES_MISSING


def doctor(args: argparse.Namespace) -> int:
    from console.services.database import load_django, require_console

    folder = DataFolder.locate(args.data_dir)
    require_console(folder)
    load_django(folder)

    from console.operations.doctor import findings_of

    findings = list(findings_of(folder))
    lines = (f"{each.result:8} {each.name:12} {each.detail}" for each in findings)
    print(json.dumps([asdict(each) for each in findings], indent=2) if args.json else "\n".join(lines))
    return int(any(each.result == "failed" for each in findings))


def prune(args: argparse.Namespace) -> int:
    from console.services.database import is_migrated, opened_console, reporting_errors

    if args.logs is None and args.traces is None:
        raise ServiceError("Say what to remove, with --logs DAYS, --traces DAYS or both.")
    with reporting_errors("pruning"), opened_console(DataFolder.locate(args.data_dir)):
        from console.services.storage import require_own_storage

        if not is_migrated():
            raise ServiceError("The database lacks migrations that this version needs; start the console first.")
        require_own_storage()
        return max(_prune("log", args.logs, args.dry_run), _prune("traces", args.traces, args.dry_run))


def _prune(part: "Part", age: int | None, dry_run: bool) -> int:
    from runs.actions.evidence import pruning

    if age is None:
        return 0
    verb, sizes, status = "Would prune" if dry_run else "Pruned", [], 0
    for run_id in pruning.runs_due(part, age).values_list("id", flat=True):
        # Read again, since it may have been tagged while others were pruned.
        if not (run := pruning.runs_due(part, age).filter(pk=run_id).first()):
            continue
        done = pruning.prune(run, part, dry_run=dry_run)
        if done.refusal:
            print(f"Kept the {part} of run {run_id}: {done.refusal}.", file=sys.stderr)
            status = 1
        elif done.files:
            sizes.append(sum(done.files.values()))
            print(f"{verb} the {part} of run {run_id}: {sizes[-1]:,} bytes.", flush=True)
    print(f"{verb} the {part} of {len(sizes):,} run{'s' * (len(sizes) != 1)}: {sum(sizes):,} bytes in all.")
    return status
