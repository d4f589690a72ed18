import argparse
import sys
from typing import TYPE_CHECKING

from console.cli.options import Commands, add_data_dir, days
from console.services.errors import ServiceError
from console.services.folder import DataFolder

if TYPE_CHECKING:
    from runs.actions.evidence.pruning import Part


def register(commands: Commands) -> None:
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


def prune(args: argparse.Namespace) -> int:
    from console.services.database import is_migrated
    from console.services.maintenance import explained, opened_console

    if args.logs is None and args.traces is None:
        raise ServiceError("Say what to remove, with --logs DAYS, --traces DAYS or both.")
    with explained("pruning"), opened_console(DataFolder.locate(args.data_dir)):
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
