"""`heldout backup` and `heldout restore`."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from console.cli.options import Commands, add_data_dir
from console.services.errors import ServiceError
from console.services.folder import DataFolder

if TYPE_CHECKING:
    from console.backups.layout import Contents

FILES_MISSING = 3


def register(commands: Commands) -> None:
    _add(commands, backup, "copy a console, running or not, into a new folder", "must not exist yet")
    _add(commands, restore, "make a new console from a backup", "as `heldout backup` made it").add_argument(
        "--start-queued", action="store_true", help="run what was queued: only if the original has not run since"
    )


def _add(
    commands: Commands, handler: Callable[[argparse.Namespace], int], purpose: str, folder: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(handler.__name__, help=purpose)
    parser.add_argument("folder", metavar="FOLDER", type=lambda text: Path(text).expanduser().resolve(), help=folder)
    add_data_dir(parser)
    parser.set_defaults(handler=handler)
    return parser


def backup(args: argparse.Namespace) -> int:
    from console.services.maintenance import explained, opened_console

    with explained("backup"), opened_console(DataFolder.locate(args.data_dir)):
        from console.backups.taking import take_backup

        contents = take_backup(args.folder)
    print(f"Backed up {_described(contents)} to {args.folder}. It holds the secret key, so keep it private.")
    return _report_missing(contents)


def restore(args: argparse.Namespace) -> int:
    from console.backups.layout import Backup
    from console.services.database import connect, load_django, running_database
    from console.services.maintenance import explained

    folder, source = DataFolder.locate(args.data_dir), Backup(args.folder)
    with explained("restore"):
        contents = source.checked()
        _adopt_key(folder, source.secret_key())
        folder.prepare()
        with running_database(folder):
            load_django(folder)
            connect()

            from console.backups.restoring import restore_backup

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
