"""Measures the console beside an MLflow server, on one Postgres. docs/performance.md has the method."""

import argparse
import signal
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks.console.bench import Bench, running_bench
from benchmarks.console.report import Report, describe

# Modules of this package, in the order in which they run. Each has `measure(bench)`, which yields or returns results.
CASES = [
    "ingest_attempts",
    "ingest_metrics",
    "chart",
    "overlay",
    "runs_list",
    "live",
    "bundles",
    "search",
    "large_pages",
]


def run_case(name: str, bench: Bench, report: Report) -> None:
    print(f"==> {name}", file=sys.stderr)
    began = time.monotonic()
    try:
        bench.reset()
        for result in import_module(f"{__package__}.{name}").measure(bench):
            report.results.append(result)
    except Exception as error:
        traceback.print_exc()
        print(bench.stack.logs(), file=sys.stderr)
        report.failures[name] = f"{type(error).__name__}: {error}"
    print(f"    took {time.monotonic() - began:.0f} s", file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1, metavar="F", help="a share of the full sizes, to rehearse")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if not 0 < args.scale < float("inf"):
        parser.error("--scale must be a number above 0")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json cannot write {args.json}; name a file in a folder that exists")
    return args


def main() -> int:
    """A missed target is a result. Only a case that could not be measured is a failure."""
    args = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with running_bench(args.scale) as bench:
        report = Report(describe(bench))
        try:
            for name in args.cases or CASES:
                run_case(name, bench, report)
        except KeyboardInterrupt:
            report.failures[name] = "Interrupted."
        print(report.text())
        if args.json:
            args.json.write_text(report.json())
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
