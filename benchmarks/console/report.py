"""The results with the conditions that they were measured in, as a Markdown table or as JSON."""

import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.console.bench import WEB_PROCESSES, Bench
from benchmarks.console.result import Result
from scripts import install_mlflow
from scripts.steps import ROOT

_HEADINGS = ["Work", "Heldout", "Compared with", "Ratio", "Target", "Result"]


@dataclass
class Report:
    conditions: dict[str, str]
    results: list[Result] = field(default_factory=list)
    # A case's name to what stopped it.
    failures: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.results)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        table = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        conditions = [f"{name}: {value}" for name, value in self.conditions.items()]
        failures = [f"{name} failed. {why.partition(chr(10))[0]}" for name, why in self.failures.items()]
        return "\n\n".join("\n".join(part) for part in (conditions, table, failures) if part)

    def json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n"


def describe(bench: Bench) -> dict[str, str]:
    names = ("server_version", "fsync", "synchronous_commit", "shared_buffers")
    version, *settings = (bench.stack.sql(f"SHOW {name}")[0][0] for name in names)
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Machine": f"{_processor()}, {psutil.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}",
        "Load before the first case": f"{psutil.getloadavg()[0]:.1f}",
        "Heldout": f"{metadata.version('heldout-console')} {_commit()}".strip(),
        "MLflow": install_mlflow.VERSION,
        "Python": platform.python_version(),
        "Postgres": ", ".join([version, *map("{} {}".format, names[1:], settings)]),
        "Web processes of each server": str(WEB_PROCESSES),
        "Sizes": "full" if bench.scale == 1 else f"{bench.scale:g} of full, where the targets are for full sizes",
    }


def _cells(result: Result) -> list[str]:
    return [
        result.work,
        _figure(result.ours, result.unit),
        "" if result.baseline is None else f"{result.against}: {_figure(result.baseline, result.unit)}",
        "" if result.ratio is None else f"{result.ratio:.2f}×",
        result.target,
        {True: "met", False: "MISSED", None: ""}[result.met],
    ]


def _figure(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    return name[1] if name else platform.machine()


def _commit() -> str:
    if not (ROOT / ".git").exists():
        return ""
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
