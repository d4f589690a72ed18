"""Asks another process for the same tasks and the same judgements."""

from itertools import islice

from environments.check.census import Census
from environments.check.findings import Finding, finding
from environments.episodes import Task
from environments.host.client import HostedEnvironment
from environments.host.episode import HostedEpisode
from environments.host.play import replay
from environments.splits import SCORING_SEED, distinct_tasks

COMPARED_TASKS = 20


def determinism(hosted: HostedEnvironment, census: Census, played: list[HostedEpisode]) -> Finding:
    hosted.close()
    # Backwards, so that what one episode leaves behind for the next shows too.
    played = played[::-1] if hosted.traits.deterministic else []
    differing = sum(_course(one) != _course(other) for one, other in zip(played, replay(hosted, played), strict=True))
    first: list[Task] = list(census.tasks.values())[: min(COMPARED_TASKS, max(len(census.tasks) // 2, 1))]
    if list(islice(distinct_tasks(hosted.tasks(SCORING_SEED)), len(first))) != first:
        return finding("deterministic", "failed", "The same seed gave other tasks in a new process.")
    if not hosted.traits.deterministic:
        detail = "Its tasks repeat, but its adapter does not promise that episodes do, so runs are not replayed."
        return finding("deterministic", "warning", detail)
    if differing:
        detail = f"{differing} of {len(played)} episodes went differently in a new process."
        return finding("deterministic", "failed", f"{detail} Its adapter declares that they cannot.")
    detail = f"A new process gave the same tasks, and the same course to {len(played)} episodes."
    return finding("deterministic", "passed", detail)


def _course(episode: HostedEpisode) -> object:
    return episode.messages, episode.rewards, episode.ending.outcome, episode.ending.reward
