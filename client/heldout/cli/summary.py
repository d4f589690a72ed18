"""A run in words. What is not known is never printed as zero."""

from __future__ import annotations

from heldout.api import Json
from heldout.cli.terminal import table

UNKNOWN = "-"
_STOPPED = {
    "user": "by a user",
    "spending_limit": "at its spending limit",
    "time_limit": "at its time limit",
    "shutdown": "because its worker was shut down",
}
_EARLIER_RUNS = 5
_CELLS = ("fixed", "regressed", "both_passed", "both_failed")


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
    if comparison["difference"] is not None:
        facts += [("Change", _change(comparison)), ("Tasks", _tasks(comparison))]
    if (comparison.get("look") or 1) > 1:
        facts.append(("Look", f"{comparison['look']:,} at these tasks, so the level is {comparison['alpha']:.3g}"))
        facts += _earlier(comparison["earlier"])
    if warm := comparison.get("warm_start"):
        stages = (("Warm start", warm["supervised"]), ("GRPO", warm["grpo"]))
        facts += [(name, f"{_change(gain)} ({gain['verdict']})") for name, gain in stages if gain["pairs"]]
    warnings = [each["message"] if isinstance(each, dict) else each for each in comparison["warnings"]]
    return [*facts, *(("Warning", warning) for warning in warnings)]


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
