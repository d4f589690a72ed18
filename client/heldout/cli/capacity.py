"""`clusters` and `quota`: where runs can go, and how much a team may use."""

from __future__ import annotations

import argparse

from heldout.api import Json
from heldout.cli.base import Commands, Exit, add_command, connect, dollars, positive, print_result, table

LIMITS = ("monthly_spending", "gpus", "runs")


def register(commands: Commands) -> None:
    add_command(commands, "clusters", clusters, "list the clusters, with what runs and waits on each")

    group = commands.add_parser("quota", help="list and set the teams' quotas", allow_abbrev=False)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_command(actions, "ls", ls, "list quotas and their use; the operator sees every team's")

    parser = add_command(actions, "set", set_quota, "change a team's quota, as an owner of the operator's team")
    parser.add_argument("team", metavar="TEAM", help="its name")
    unset = argparse.SUPPRESS
    parser.add_argument("--monthly-spending", metavar="DOLLARS", type=amount, default=unset, help="or none")
    for name in ("gpus", "runs"):
        parser.add_argument(f"--{name}", metavar="N", type=count, default=unset, help="at once, or none")


def amount(text: str) -> str | None:
    return None if text == "none" else dollars(text)


def count(text: str) -> int | None:
    return None if text == "none" else 0 if text == "0" else positive(text)


def clusters(args: argparse.Namespace) -> int:
    found = connect().clusters()
    rows = [
        (
            each["name"],
            each["scheduler"],
            "offline" if not each["online"] else "draining" if each["draining"] else "online",
            f"{each['gpus_per_node']} x {each['gpu_type'] or 'GPU'}" if each["gpus_per_node"] else "no GPU",
            each["max_nodes"],
            f"${each['price_per_gpu_hour']}",
            each["running_runs"],
            each["running_gpus"],
            each["waiting_runs"] + each["unsubmitted_runs"],
        )
        for each in found
    ]
    heading = ("NAME", "SCHEDULER", "STATE", "NODE", "MAX NODES", "GPU-HOUR", "RUNNING", "GPUS", "QUEUED")
    problems = [f"{each['name']}: {each['problem']}" for each in found if each["problem"]]
    print_result(args, found, *table([heading, *rows]), *problems)
    return Exit.OK


def ls(args: argparse.Namespace) -> int:
    quotas = connect().quotas()
    print_result(args, quotas, *_table(quotas))
    return Exit.OK


def set_quota(args: argparse.Namespace) -> int:
    quota = connect().set_quota(args.team, **{name: getattr(args, name) for name in LIMITS if name in args})
    print_result(args, quota, *_table([quota]))
    return Exit.OK


def _table(quotas: list[Json]) -> list[str]:
    rows = [
        (
            _of(f"${each['spent']}", each["monthly_spending"] and f"${each['monthly_spending']}"),
            f"${each['reserved']}",
            _of(each["gpus_in_use"], each["gpus"]),
            _of(each["runs_in_use"], each["runs"]),
            each["team_name"],
        )
        for each in quotas
    ]
    return table([("SPENT", "RESERVED", "GPUS", "RUNS", "TEAM"), *rows])


def _of(used: object, limit: object) -> str:
    return str(used) if limit is None else f"{used} of {limit}"
