import json
from itertools import islice

from environments.episodes import Reply
from environments.host.client import repeat, solve


def first(environment, count, seed=0):
    return list(islice(environment.tasks(seed), count))


def results(episodes):
    return [(str(episode.judgement.outcome), episode.judgement.reward) for episode in episodes]


def calling(*calls):
    """A reply of tool calls, each a name and its arguments."""
    written = [
        {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)} for name, given in calls
    ]
    return Reply("", tool_calls=[{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(written)])


def played(hosted, task, *replies):
    """The episode after these replies, stopped if they did not end it."""
    episodes = hosted.start([task])
    for reply in replies:
        hosted.step(episodes, [Reply(reply) if isinstance(reply, str) else reply])
    hosted.stop(episodes, "Out of turns.")
    return episodes[0]


def assert_script_passes_and_silence_fails(hosted, tasks):
    assert results(solve(hosted, tasks)) == [("passed", 1.0)] * len(tasks)
    assert results(repeat(hosted, tasks, Reply(""), 5)) == [("failed", 0.0)] * len(tasks)
