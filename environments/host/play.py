"""Plays whole episodes without a model."""

from collections.abc import Callable, Sequence

from environments.episodes import Reply, Task
from environments.host.client import HostedEnvironment
from environments.host.episode import HostedEpisode

# The next reply of each open episode, or None to stop it. An episode comes with its task's place in the list.
Players = Callable[[dict[HostedEpisode, int]], list[Reply | None]]

SOLUTION_TURNS = 2000


def play(hosted: HostedEnvironment, tasks: Sequence[Task], players: Players, max_turns: int) -> list[HostedEpisode]:
    """An ended episode for each task."""
    episodes: list[HostedEpisode] = []
    for wave in hosted.waves(tasks):
        started = hosted.start(wave)
        for _ in range(max_turns):
            going = {each: place for place, each in enumerate(started, len(episodes)) if not each.judgement}
            if not going:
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
    return play(hosted, tasks, lambda going: hosted.advise(list(going)), max_turns)


def repeat(hosted: HostedEnvironment, tasks: Sequence[Task], reply: Reply, max_turns: int) -> list[HostedEpisode]:
    """By a player that says the same on every turn."""
    return play(hosted, tasks, lambda going: [reply for _ in going], max_turns)


def recite(hosted: HostedEnvironment, tasks: Sequence[Task], scripts: Sequence[Sequence[Reply]]) -> list[HostedEpisode]:
    """By players that give their task's script, whatever they are told, and then stop."""

    def players(going: dict[HostedEpisode, int]) -> list[Reply | None]:
        return [next(iter(scripts[place][len(episode.replies) :]), None) for episode, place in going.items()]

    return play(hosted, tasks, players, max(map(len, scripts), default=0))


def replay(hosted: HostedEnvironment, episodes: Sequence[HostedEpisode]) -> list[HostedEpisode]:
    """A score may depend on the rest of its group, so whole groups are played again."""
    whole = list(dict.fromkeys(member for episode in episodes for member in episode.group or [episode]))
    played = recite(hosted, [episode.task for episode in whole], [episode.replies for episode in whole])
    again = dict(zip(whole, played, strict=True))
    return [again[episode] for episode in episodes]
