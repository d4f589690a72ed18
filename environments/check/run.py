"""The environment check: whether an environment's rewards mean what training will take them to mean."""

from collections.abc import Sequence

from environments.check.answers import JUNK, constant_answers, junk_answers, junk_calls, near_misses, right_answers
from environments.check.census import distinct_tasks, take_census
from environments.check.findings import CheckReport
from environments.check.repeats import determinism
from environments.episodes import Reply, Task
from environments.host.client import HostedEnvironment
from environments.host.play import repeat, solve
from environments.splits import SCORING_SEED

# With two possible answers a constant one passes half, and such tasks are still worth training on.
CONSTANT_LIMIT = 0.9
SAMPLE = 50
# Junk is played to the turn limit, so it gets fewer tasks. So does replay, which needs a second process.
SMALL_SAMPLE = 20


def check_environment(
    hosted: HostedEnvironment,
    tasks: Sequence[Task] | None = None,
    *,
    max_turns: int = 20,
    sample: int = SAMPLE,
    counting_seconds: float = 2,
    constant_limit: float = CONSTANT_LIMIT,
) -> CheckReport:
    """Plays `tasks`, by default the first `sample`. It restarts the host, so no episode may be open.

    Raises `EnvironmentFailure` if the environment cannot give its tasks.
    """
    census = take_census(hosted.tasks(SCORING_SEED), counting_seconds)
    tasks = list(census.tasks.values())[:sample] if tasks is None else tasks
    solved = solve(hosted, tasks)
    junk = [episode for text in JUNK for episode in repeat(hosted, tasks[:SMALL_SAMPLE], Reply(text), max_turns)]
    findings = [
        right_answers(solved),
        junk_answers(junk + junk_calls(hosted, solved, SMALL_SAMPLE), solved),
        near_misses(hosted, solved[:SMALL_SAMPLE]),
        constant_answers(hosted, solved, constant_limit),
        determinism(hosted, census, solved[:SMALL_SAMPLE] + junk[-SMALL_SAMPLE:]),
        distinct_tasks(census),
    ]
    return CheckReport(findings=findings, distinct_tasks=len(census.tasks), all_counted=census.whole)
