"""Judges saved answers again, for the evidence check and the offline verifier."""

from collections.abc import Callable

from environments.graders.comparing import saved_judge
from runs.protocol.manifest import JobManifest, ResultRow
from runs.protocol.vocabulary import Outcome


def regrader(manifest: JobManifest) -> Callable[[ResultRow], Outcome | None] | None:
    """None when the grader is more than a text comparison: then the job's replay stands in for this.

    The manifest may come from a stranger.
    """
    settings = manifest.recipe.get("grader")
    judge = saved_judge(settings) if isinstance(settings, dict) else None
    if judge is None:
        return None

    def regrade(row: ResultRow) -> Outcome | None:
        grading = row.grading
        if row.outcome in (None, Outcome.ERROR) or grading is None or grading.expected is None:
            return None
        return judge(grading.answer, grading.expected, bool(grading.truncated))

    return regrade
