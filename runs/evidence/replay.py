"""Where grading means running an environment, the job replays its episodes. This holds the rows to that replay."""

from collections.abc import Mapping

from runs.evidence.comparison import Unavailable
from runs.evidence.wording import counted, some_of
from runs.protocol.manifest import JobManifest
from runs.protocol.results import ResultsDigest
from runs.protocol.vocabulary import Phase

NO_REPLAY = "The recipe's grader is not one of Heldout's text comparisons, and the job recorded no replay."


def check_replay(job: JobManifest, digests: Mapping[Phase, ResultsDigest], judged: int) -> tuple[bool, str]:
    """Whether all `judged` attempts were replayed, and a sentence. Raises `Unavailable` if replay disagreed."""
    replays = {phase: record.replay for phase, record in job.phases.items() if record.replay}
    for phase, replay in replays.items():
        if replay.differing or replay.results_digest != digests[phase].hexdigest():
            tasks = f" for {some_of(replay.differing)}" if replay.differing else ""
            raise Unavailable("evidence_mismatch", f"Replay gave other {phase} results than the saved ones{tasks}.")
    replayed = sum(replay.replayed for replay in replays.values())
    agreed = "replayed on the worker, in a new process, and got the same outcome and reward"
    if replayed and replayed == judged:
        return True, f"{counted(replayed, 'episode')} {'was' if replayed == 1 else 'were'} {agreed}."
    reason = next((replay.reason for replay in replays.values() if replay.reason), NO_REPLAY)
    if not replayed:
        return False, f"No episode was graded again. {reason}"
    return False, f"Only {replayed:,} of {counted(judged, 'episode')} were {agreed}. {reason}"
