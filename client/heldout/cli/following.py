"""Follows a run and prints its log, progress and summary. What is not known is never printed as zero."""

from __future__ import annotations

import argparse
import os
import sys

from heldout.api import Client, Json, is_over
from heldout.cli.base import Exit, LogText, connect, print_json, print_result, safe, say, show, table, width, write
from heldout.cli.files import output_notes

UNKNOWN = "-"
_STOPPED = {
    "user": "by a user",
    "spending_limit": "at its spending limit",
    "time_limit": "at its time limit",
    "shutdown": "because its worker was shut down",
    "preempted": "because the scheduler took its nodes back",
}
_EARLIER_RUNS = 5
_CELLS = ("fixed", "regressed", "both_passed", "both_failed")

BAR_CELLS = 20

OUTAGE_SECONDS = 600


def wants_to_follow(args: argparse.Namespace) -> bool:
    return args.follow or args.fail_unless_improved


def started(client: Client, run: Json, args: argparse.Namespace, *, with_log: bool = False) -> int:
    """Prints the link of a run that was just launched, and follows it if asked. Returns the exit status."""
    if wants_to_follow(args):
        say(client.link(run["id"]))
        log = LogPrinter(following_client()) if with_log and not args.json else None
        return ended(client, follow(run, log), args, after_log=log)
    if args.json:
        print_json(run)
    else:
        say(f"{run['name']} is {state_of(run)}")
        show(client.link(run["id"]))
    return Exit.OK


def follow(run: Json, log: LogPrinter | None = None) -> Json:
    progress = _Progress()
    try:
        for latest in following_client().watch(run["id"]):
            run = latest
            if log:
                progress.clear()
                log.catch_up(run)
            if not (is_over(run) or (log and log.mid_line)):
                progress.update(run)
    except KeyboardInterrupt:
        progress.clear()
        say(f"The run goes on. To end it: heldout stop {run['id'][:8]}")
        raise
    finally:
        progress.clear()
        if log:
            log.close()
    if successor := run.get("resumed_as"):
        client = following_client()
        say(f"The run was {state_of(run).rstrip('.')}. It goes on as {client.link(successor)}")
        return follow(client.get(f"runs/{successor}/"))
    return run


def ended(client: Client, run: Json, args: argparse.Namespace, after_log: LogPrinter | None = None) -> int:
    if after_log and run["log_size"]:
        show(*[""] * (1 + after_log.mid_line))
    return _exit_status(run, print_run(client, run, args), args)


def print_run(client: Client, run: Json, args: argparse.Namespace) -> Json | None:
    """Returns the comparison, which is asked for anew: evidence may have changed since the run ended."""
    comparison = client.comparison(run["id"]) if run["concluded_at"] else None
    outputs = client.get(f"runs/{run['id']}/outputs/", limit=1) if run["ingested_at"] else None
    print_result(
        args,
        {**run, "comparison": comparison, "unstored": outputs and outputs["unstored"]},
        *describe(run, client.link(run["id"]), comparison),
    )
    if outputs and (notes := output_notes(run["id"], outputs)):
        if args.json:
            say(*notes)
        else:
            show("", *notes)
    return comparison


def _exit_status(run: Json, comparison: Json | None, args: argparse.Namespace) -> int:
    if run["status"] != "succeeded":
        return Exit.NOT_SUCCEEDED
    if args.fail_unless_improved and not (comparison and comparison["verdict"] == "improved"):
        return Exit.NOT_IMPROVED
    return Exit.OK


def following_client() -> Client:
    """One that waits out a restart of the console."""
    return connect(OUTAGE_SECONDS)


def state_of(run: Json) -> str:
    if run["status"] == "stopped":
        return f"stopped {_STOPPED.get(run['reason'], '')}".strip()
    cause = run["reason"] or run["waiting_for"]
    return f"{run['status']}: {cause}" if cause else run["status"]


def cost_of(run: Json) -> str:
    return UNKNOWN if run["cost"] is None else f"${run['cost']}"


def spending_of(run: Json) -> str:
    return "not known" if run["cost"] is None else f"{cost_of(run)} of ${run['spending_limit']}"


def describe(run: Json, link: str, comparison: Json | None) -> list[str]:
    events = "{accepted:,} accepted, {duplicates:,} duplicates, {rejected:,} rejected".format(**run["events"])
    facts = [("Run", run["name"]), ("Link", link), ("Status", state_of(run)), ("Cost", spending_of(run))]
    facts += [("Resumes", run["resumes"])] if run["resumes"] else []
    facts += [("Resumed as", run["resumed_as"])] if run.get("resumed_as") else []
    facts += [("Events", events), *(("Warning", flag["message"]) for flag in run["flags"])]
    if trust := run.get("original_trust"):
        facts.append(("Imported", f"{trust.replace('_', '-')} on its own console"))
    if run.get("results_lost"):
        facts.append(("Warning", "Held-out results were rejected or lost, so the figures may not be the last."))
    return [*table(facts), "", *_phases(run), *(["", *table(_comparison(comparison))] if comparison else [])]


def _phases(run: Json) -> list[str]:
    reported = {name: tally for name, tally in run["phases"].items() if tally["attempts"] or tally["in_progress"]}
    if not reported:
        return ["No attempts have been reported."]
    heading = ("PHASE", "ATTEMPTS", "PASS RATE", "MEAN REWARD", "ERRORS", "IN PROGRESS")
    return table([heading, *(_phase(name, tally) for name, tally in reported.items())])


def _phase(name: str, tally: Json) -> tuple[object, ...]:
    share = f"{tally['passed']:,}/{tally['passed'] + tally['failed']:,}"
    rate = UNKNOWN if tally["pass_rate"] is None else f"{tally['pass_rate']:.1%} ({share})"
    reward = UNKNOWN if tally["mean_reward"] is None else f"{tally['mean_reward']:.4g}"
    label = name if tally.get("step") is None else f"{name}, step {tally['step']}"
    return label, f"{tally['attempts']:,}", rate, reward, f"{tally['errors']:,}", f"{tally['in_progress']:,}"


def _comparison(comparison: Json) -> list[tuple[str, str]]:
    basis = comparison["reason"] or comparison["trust"] or "not checked"
    facts = [("Verdict", f"{comparison['verdict']} ({basis.replace('_', ' ')})")]
    environments = comparison.get("environments") or []
    facts += [("Guard" if row["guard"] else "Environment", _environment(row)) for row in environments]
    if comparison["difference"] is not None:
        facts += [("Overall" if environments else "Change", _change(comparison)), ("Tasks", _tasks(comparison))]
    if passes := comparison.get("pass_at_k"):
        for name, row in (("avg", passes[0]), ("pass", passes[-1])):
            facts.append((f"{name}@{passes[-1]['k']}", "{baseline:.1%} to {evaluation:.1%}".format(**row)))
    if validation := comparison.get("validation"):
        choice = "step {chosen_step:,}, the {keep} of {0:,} on validation".format(
            len(validation["points"]), **validation
        )
        facts.append(("Checkpoint", choice + "; training stopped early" * validation["stopped_early"]))
    if (comparison.get("look") or 1) > 1:
        facts.append(("Look", f"{comparison['look']:,} at these tasks, so the level is {comparison['alpha']:.3g}"))
        facts += _earlier(comparison["earlier"])
    teachers = {each["stage"]: each for each in comparison.get("teachers") or []}
    facts += [("Teacher", _teacher(each)) for each in teachers.values()]
    if warm := comparison.get("warm_start"):
        stages = (
            ("Warm start", warm["supervised"]),
            ("Distillation" if "distillation" in teachers else "GRPO", warm["grpo"]),
        )
        facts += [(name, f"{_change(gain)} ({gain['verdict']})") for name, gain in stages if gain["pairs"]]
    facts += [("Judge", judge) for judge in comparison.get("judges") or []]
    facts += [(side["phase"].capitalize(), _side(side)) for side in comparison.get("sides") or []]
    warnings = [each["message"] if isinstance(each, dict) else each for each in comparison["warnings"]]
    return [*facts, *(("Warning", warning) for warning in warnings)]


def _teacher(teacher: Json) -> str:
    counts = teacher["rollouts"]
    work = "{tried:,} attempts, {errors:,} errors, {kept:,} kept".format(**counts) if counts else "distilled"
    return f"{teacher['model']}: {work}, on {teacher['tasks']:,} training tasks"


def _side(side: Json) -> str:
    score = UNKNOWN if side["score"] is None else f"{side['score']:.4g}"
    cost = f"{'at most ' * side['cost_is_bound']}${side['cost']:.6f} for {side['attempts']:,} attempts"
    latency = UNKNOWN if side["median_seconds"] is None else f"{side['median_seconds']:.2f} s"
    return f"{side['model']}: score {score}, {cost}, median latency {latency}"


def _environment(row: Json) -> str:
    result = f"{row['name'] or '(unnamed)'}: {row['verdict']}"
    if row["pairs"]:
        result += ", {before:.4g} to {after:.4g} on {pairs:,} tasks, {0}".format(_change(row), **row)
    return result + (f", {row['missing']:,} missing" if row["missing"] else "")


def _earlier(earlier: Json) -> list[tuple[str, str]]:
    listed = earlier["latest"][-_EARLIER_RUNS:]
    facts = [
        ("Earlier run", f"{run['id']} ({'deleted' if run['deleted'] else run['verdict'] or 'not sealed'})")
        for run in listed
    ]
    more = earlier["runs"] - len(listed)
    return [*facts, ("Earlier runs", f"and {more:,} before those")] if more else facts


def _change(comparison: Json) -> str:
    parts = [f"{comparison['difference']:+.4f}"]
    if comparison["interval"]:
        parts.append("interval {:+.4f} to {:+.4f}".format(*comparison["interval"]))
    if comparison["p_value"] is not None:
        parts.append(f"p = {comparison['p_value']:.3g}")
    return ", ".join(parts)


def _tasks(comparison: Json) -> str:
    counts = [(comparison[name], name.replace("_", " ")) for name in ("pairs", *_CELLS, "missing")]
    return ", ".join(f"{count:,} {name}" for count, name in counts if count is not None)


class LogPrinter:
    """Prints what is new in a run's log: exactly to a file or pipe, and made harmless to a terminal."""

    def __init__(self, client: Client, *, as_json: bool = False) -> None:
        self._client = client
        self._as_json = as_json
        self._text = LogText()
        self._offset = 0
        self._on_terminal = sys.stdout.isatty() and not as_json
        self.mid_line = False

    def catch_up(self, run: Json) -> None:
        for piece in self._client.log(run["id"], self._offset, run["log_size"]):
            start, self._offset = self._offset, self._offset + len(piece)
            if self._as_json:
                final = is_over(run) and self._offset == run["log_size"]
                print_json({"offset": start, "text": self._text.plain(piece, final=final)})
            elif self._on_terminal:
                write(sys.stdout, self._text.for_terminal(piece))
            else:
                sys.stdout.buffer.write(piece)
                sys.stdout.flush()
            self.mid_line = not (self._as_json or piece.endswith(b"\n"))

    def close(self) -> None:
        if self._on_terminal:
            write(sys.stdout, "\x1b[0m" + "\n" * self.mid_line)
            self.mid_line = False


class _Progress:
    """On standard error: a bar on a terminal, and otherwise a line for each tenth."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = False
        self._stage: object = None

    def update(self, run: Json) -> None:
        phase, done, planned = _position(run)
        if self._on_terminal:
            write(sys.stderr, f"\r\x1b[K{_fitted(safe(_line(run)))}")
            self._drawn = True
        elif (stage := (state_of(run), phase, planned and min(10 * done // planned, 10))) != self._stage:
            self._stage = stage
            say(_line(run))

    def clear(self) -> None:
        if self._drawn:
            write(sys.stderr, "\r\x1b[K")
            self._drawn = False


def _position(run: Json) -> tuple[str | None, int, int | None]:
    """The last phase to have begun, its completed attempts, and how many are planned."""
    for phase, tally in reversed(run["phases"].items()):
        if phase != "validation" and (tally["attempts"] or tally["in_progress"]):
            return phase, tally["attempts"], run["plan"].get(phase, run["task_target"])
    return None, 0, None


def _line(run: Json) -> str:
    phase, done, planned = _position(run)
    parts = [state_of(run)]
    if phase and planned:
        bar = "#" * min(BAR_CELLS * done // planned, BAR_CELLS)
        parts.append(f"{phase} [{bar:-<{BAR_CELLS}}] {done:,}/{planned:,}")
    elif phase:
        parts.append(f"{phase}, {done:,} done")
    if run["seconds_left"] is not None:
        parts.append("about {}:{:02} left".format(*divmod(round(run["seconds_left"]), 60)))
    if run["cost"] is not None:
        parts.append(spending_of(run))
    return "  ".join([*parts, *(flag["message"] for flag in run["flags"])])


def _fitted(line: str) -> str:
    """A line that wraps cannot be drawn over."""
    room = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    line = line[:room]
    while width(line) > room:
        line = line[:-1]
    return line
