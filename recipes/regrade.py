"""Judges saved answers again, for the evidence check and the offline verifier."""

from collections.abc import Callable

from environments.graders.comparing import saved_judge
from runs.protocol.manifest import JobManifest, ResultRow
from runs.protocol.vocabulary import Outcome


def regrader(manifest: JobManifest) -> Callable[[ResultRow], Outcome | None] | None:
    """None when a grader is more than a text comparison: then the job's replay stands in for this.

    The manifest may come from a stranger.
    """
    owners = manifest.members("environments", "guards").items() or [(None, manifest.recipe)]
    graders = {name: owner.get("grader") for name, owner in owners}
    judges = {name: saved_judge(each) if isinstance(each, dict) else None for name, each in graders.items()}
    if None in judges.values():
        return None

    def regrade(row: ResultRow) -> Outcome | None:
        grading, judge = row.grading, judges.get(row.environment)
        if row.outcome in (None, Outcome.ERROR) or judge is None or grading is None or grading.expected is None:
            return None
        return judge(grading.answer, grading.expected, bool(grading.truncated))

    return regrade
