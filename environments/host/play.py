"""Plays whole episodes without a model."""

from collections.abc import Callable, Sequence

from environments.episodes import Reply, Task
from environments.host.client import HostedEnvironment
from environments.host.episode import HostedEpisode

# The next reply of each open episode, or None to stop it.
Players = Callable[[list[HostedEpisode]], list[Reply | None]]

SOLUTION_TURNS = 2000


def play(hosted: HostedEnvironment, tasks: Sequence[Task], players: Players, max_turns: int) -> list[HostedEpisode]:
    """An ended episode for each task."""
    episodes = []
    for wave in hosted.waves(tasks):
        started = hosted.start(wave)
        for _ in range(max_turns):
            if not (going := [episode for episode in started if not episode.judgement]):
                break
            replies = dict(zip(going, players(going), strict=True))
            hosted.stop([episode for episode in going if replies[episode] is None], "The player had nothing to say.")
            said = {episode: reply for episode, reply in replies.items() if reply}
            hosted.step(list(said), list(said.values()))
        hosted.stop(started, f"The episode had not ended after {max_turns} turns.")
        episodes += started
    return episodes


def solve(hosted: HostedEnvironment, tasks: Sequence[Task], max_turns: int = SOLUTION_TURNS) -> list[HostedEpisode]:
    """By the adapter's scripted player. Where it has none, the episode has no `replies`."""
    return play(hosted, tasks, hosted.advise, max_turns)


def repeat(hosted: HostedEnvironment, tasks: Sequence[Task], reply: Reply, max_turns: int) -> list[HostedEpisode]:
    """By a player that says the same on every turn."""
    return play(hosted, tasks, lambda going: [reply for _ in going], max_turns)
