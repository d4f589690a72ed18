"""`import`: other tools' evaluation logs."""

from __future__ import annotations

import argparse
from pathlib import Path

from heldout.cli.base import Commands, Exit, add_command, connect, given
from heldout.cli.following import print_run
from heldout.errors import ApiError, HeldoutError


def register(commands: Commands) -> None:
    parser = add_command(commands, "import", import_logs, "import logs of Inspect, verifiers or lm-eval as a run")
    parser.add_argument("paths", metavar="LOG", type=Path, nargs="+", help="one model's files, or their folder")
    parser.add_argument(
        "--baseline", metavar="LOG", type=Path, action="append", help="another model's; the run then has a verdict"
    )
    parser.add_argument(
        "--score", metavar="NAME", action="append", help="the scorer, metric or filter that counts; may be repeated"
    )
    parser.add_argument("--name", help="what the run is called")
    parser.add_argument("--model", metavar="NAME", help="the model's label, if the files do not name it")


def import_logs(args: argparse.Namespace) -> int:
    # The console reads every sample before it answers.
    client = connect(timeout=1800)
    try:
        run = client.import_logs(*args.paths, **given(args, "baseline", "score", "name", "model"))
    except ApiError as error:
        if error.problem.get("field") == "score" and not args.json:
            raise HeldoutError(f"{error} Name it with --score.") from None
        raise
    print_run(client, run, args)
    return Exit.OK
