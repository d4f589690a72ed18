"""`harbor`: task folders and job folders in, trajectories out."""

from __future__ import annotations

import argparse
import glob
import re
import tempfile
from pathlib import Path

from heldout.api import Client, Json
from heldout.api.external import zip_files
from heldout.cli.base import (
    Commands,
    Exit,
    add_command,
    add_limits,
    add_run_argument,
    connect,
    find_run,
    given,
    positive,
    print_json,
    say,
    show,
    table,
)
from heldout.cli.files import save
from heldout.cli.following import follow, print_run
from heldout.cli.packing import add_include, pack
from heldout.errors import HeldoutError
from heldout.reporting import PHASES

_INSTANCE_FILES = (".json", ".jsonl", ".parquet")
_TRIAL_FILES = (
    "config.json",
    "result.json",
    "agent/**/*trajectory*.json",
    "agent/**/*subagent*.json",
    "agent/*subagent*/**/*.json",
)


def register(commands: Commands) -> None:
    harbor = commands.add_parser("harbor", help="import Harbor tasks and jobs, and export trajectories")
    actions = harbor.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = add_command(actions, "tasks", add_tasks, "check task folders on a worker, and keep the sound ones")
    parser.add_argument("source", metavar="SOURCE", help="a folder, a zip or tar, a git URL, or a file of SWE-smith's")
    parser.add_argument("--name", help="what the task set is called")
    parser.add_argument("--ref", dest="git_ref", metavar="REF", help="a branch, tag or commit")
    parser.add_argument("--private", action="store_true", default=None, help="send the secret GIT_TOKEN to the host")
    parser.add_argument("--path", metavar="FOLDER", help="look only in this folder of the source")
    parser.add_argument("--sandbox", choices=["bubblewrap", "docker", "e2b", "daytona", "modal"])
    parser.add_argument("--image", help="for tasks that name none")
    parser.add_argument("--secret", dest="secrets", metavar="NAME", action="append", help="one that tasks may read")
    parser.add_argument("--held-out-percent", metavar="N", type=positive)
    parser.add_argument("--evaluation-only", action="store_true", default=None, help="hold out every task")
    add_include(parser)
    add_limits(parser)

    parser = add_command(actions, "job", add_job, "import a job folder as a self-reported run")
    parser.add_argument("job", metavar="JOB", type=Path, help="a job's folder, or a zip or tar of it")
    parser.add_argument("--baseline", metavar="FOLDER", type=Path, help="another job's; JOB is then the evaluation")
    parser.add_argument("--name", help="what the run is called")

    parser = add_command(actions, "trajectories", trajectories, "save a run's transcripts as a zip of ATIF files")
    add_run_argument(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: trajectories-ID.zip")
    parser.add_argument("--phase", choices=PHASES)
    parser.add_argument("--outcome", choices=["passed", "failed", "scored", "error"])
    parser.add_argument("--harness", metavar="NAME")


def add_tasks(args: argparse.Namespace) -> int:
    client = connect()
    body = given(args, "name", "private", "path", "sandbox", "image", "held_out_percent", "evaluation_only")
    body |= {"source": _source(client, args), **given(args, "secrets", "spending_limit", "time_limit")}
    check = client.post("harbor/tasks/", body, idempotency_key=args.idempotency_key)
    say(client.link(check["run"]))
    follow(client.run(check["run"]))
    check = client.get(f"harbor/tasks/{check['run']}/")
    if args.json:
        print_json(check)
    elif check["tasks"] is None:
        say(f"The check {'was ' * (check['status'] != 'failed')}{check['status']}. {check['reason'] or ''}")
    else:
        show(*table([(task["name"], task["split"] or task["reason"].splitlines()[0]) for task in check["tasks"]]))
        kept = f" They are the task set {check['task_set']}." if check["task_set"] else ""
        show("", f"{check['used']:,} of {len(check['tasks']):,} tasks can be used.{kept}")
    return Exit.OK if check["task_set"] else Exit.NOT_SUCCEEDED


def _source(client: Client, args: argparse.Namespace) -> Json:
    if re.match(r"\w+://|\w[\w.-]*@[\w.-]+:", args.source):
        return {"git_url": args.source, **given(args, "git_ref")}
    if args.git_ref:
        raise HeldoutError("--ref goes with a git URL.")
    path = Path(args.source)
    if not (path.is_dir() or path.suffix in _INSTANCE_FILES):
        return {"upload": client.upload(path)["id"]}
    with tempfile.TemporaryDirectory() as scratch:
        if not path.is_dir():
            zip_files({path.name: path}, archive := Path(scratch, f"{path.stem}.zip"))
            return {"upload": client.upload(archive)["id"]}
        # Inside a task, a key or an .env file is part of the puzzle.
        tasks = [glob.escape(f"{task.parent.relative_to(path)}/") + "**" for task in path.rglob("task.toml")]
        pack(path, archive := Path(scratch, f"{path.resolve().name}.zip"), [*tasks, *(args.include or ())])
        return {"upload": client.upload(archive)["id"]}


def add_job(args: argparse.Namespace) -> int:
    client = connect()
    with tempfile.TemporaryDirectory() as scratch:
        archive = args.job
        if args.baseline or args.job.is_dir():
            jobs = {"baseline/": args.baseline, "evaluation/": args.job} if args.baseline else {"": args.job}
            _pack_jobs(jobs, archive := Path(scratch, "job.zip"))
        run = client.send("POST", "harbor/jobs/", archive, "application/zip", name=args.name)
    print_run(client, run, args)
    return Exit.OK


def _pack_jobs(jobs: dict[str, Path], archive: Path) -> None:
    """Only what the console reads: a job's logs and artifacts can be very large."""
    files = {}
    for prefix, folder in jobs.items():
        if not folder.is_dir():
            raise HeldoutError(f"{folder} is not a folder.")
        for path in sorted({path for name in _TRIAL_FILES for path in folder.rglob(name) if path.is_file()}):
            files[f"{prefix}{folder.resolve().name}/{path.relative_to(folder).as_posix()}"] = path
    zip_files(files, archive)


def trajectories(args: argparse.Namespace) -> int:
    client = connect()
    run_id = find_run(client, args.run)["id"]
    target = args.output or Path(f"trajectories-{run_id[:8]}.zip")
    filters = given(args, "phase", "outcome", "harness")
    return save(client, f"runs/{run_id}/trajectories.zip", target, args, **filters)
