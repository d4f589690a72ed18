"""The environment check: whether right answers pass, wrong ones fail, and tasks are many and repeatable."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from environments.check.findings import CheckReport, Finding, finding
from environments.check.judge import judge_findings
from environments.episodes import Reply, Task, Tool, ToolCall
from environments.graders.judge import Judge
from environments.graders.spec import GraderSpec
from environments.host.client import HostedEnvironment, HostedEpisode, recite, repeat, replay, solve
from environments.splits import SCORING_SEED, distinct_tasks
from runs.protocol.vocabulary import Outcome

JUNK = ("", "I like turtles.")
CONSTANTS_TRIED = 3
CONSTANT_WARNING = 0.25
# In fewer tasks, chance alone could give most of them one answer.
MIN_TASKS_FOR_A_SHARE = 10

MAX_DRAWS = 2000
# A slow generator is given time for this many.
MIN_DRAWS = 20
# A quarter of these are held out, and fewer than 50 tasks can show only a very large effect.
ENOUGH_TASKS = 200

COMPARED_TASKS = 20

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
    judge: Judge | None = None,
) -> CheckReport:
    """Plays `tasks`, by default the first `sample`. It restarts the host, so no episode may be open.

    Raises `EnvironmentFailure` if the environment cannot give its tasks.
    """
    counted = _count_tasks(hosted.tasks(SCORING_SEED), counting_seconds)
    tasks = list(counted.tasks.values())[:sample] if tasks is None else tasks
    solved = solve(hosted, tasks)
    junk = [episode for text in JUNK for episode in repeat(hosted, tasks[:SMALL_SAMPLE], Reply(text), max_turns)]
    tried = junk + _junk_calls(hosted, solved, SMALL_SAMPLE)
    # Any words are right where the task is to call nothing. It may offer no tools, or list them in its prompt.
    grades_calls = any(part.get("kind") == "tool_call" for part in hosted.grader.get("parts", ()))
    findings = [
        _right_answers(solved),
        _junk_answers([each for each in tried if not (grades_calls and each.task.expected == "[]")], solved),
        _near_misses(hosted, solved[:SMALL_SAMPLE]),
        _constant_answers(hosted, solved, constant_limit),
        _determinism(hosted, counted, solved[:SMALL_SAMPLE] + junk[-SMALL_SAMPLE:]),
        _enough_tasks(counted),
    ]
    if judge:
        findings = [each for each in findings if each.key not in _left_to(judge.spec)]
        findings += judge_findings(hosted, judge, solved, max_turns)
    return CheckReport(findings=findings, distinct_tasks=len(counted.tasks), all_counted=counted.whole)


def _left_to(grader: GraderSpec) -> set[str]:
    """The checks that say nothing of the other parts alone, since a judge is needed for a pass."""
    others = [part for part in grader.deciding if part not in grader.judges]
    if grader.kind == "environment" or others == grader.deciding:
        return set()
    return {"junk", "near", "constant"} | (set() if others else {"right"})


def _right_answers(solved: list[HostedEpisode]) -> Finding:
    tried = [episode for episode in solved if episode.replies or _is(episode, Outcome.ERROR)]
    if not tried:
        return finding("right", "skipped", "No right answer is known for its tasks, so none was tried.")
    wrong = [episode for episode in tried if _is(episode, Outcome.FAILED, Outcome.ERROR)]
    if wrong:
        return finding("right", "failed", f"{len(wrong)} of {len(tried)} right answers did not pass. {_why(wrong[0])}")
    if scored := [episode for episode in tried if _is(episode, Outcome.SCORED)]:
        detail = f"It gives scores and no pass or fail. Right answers earned {min(map(_reward, scored)):.3g} or more."
        return finding("right", "warning", detail)
    return finding("right", "passed", f"All {len(tried)} right answers passed.")


def _junk_calls(hosted: HostedEnvironment, solved: list[HostedEpisode], count: int) -> list[HostedEpisode]:
    """Where answers go through a tool, junk in plain text never meets the grader. A tool may well raise on junk."""
    calls = ((each.task, [reply]) for each in solved for tool in each.tools for reply in _junk_calls_of(tool))
    trials = list(islice(calls, count))
    played = recite(hosted, [task for task, _ in trials], [replies for _, replies in trials])
    return [episode for episode in played if not _is(episode, Outcome.ERROR)]


def _junk_calls_of(tool: Tool) -> Iterator[Reply]:
    """Only for a tool that takes free text, since any number or listed choice may be the right one."""
    name, schema = tool["function"]["name"], tool["function"].get("parameters") or {}
    needed = {key: schema.get("properties", {}).get(key, {}) for key in schema.get("required") or ()}
    if needed and all(each.get("type") == "string" and "enum" not in each for each in needed.values()):
        for text in JUNK:
            arguments = json.dumps(dict.fromkeys(needed, text))
            call = ToolCall(id="call_1", type="function", function={"name": name, "arguments": arguments})
            yield Reply("", tool_calls=[call])


def _junk_answers(junk: list[HostedEpisode], solved: list[HostedEpisode]) -> Finding:
    of_all = f"of {len(junk)} empty and junk answers"
    if passed := [episode for episode in junk if _is(episode, Outcome.PASSED)]:
        return finding("junk", "failed", f"{len(passed)} {of_all} passed, {_said(passed[0].replies)} among them.")
    if errors := [episode for episode in junk if _is(episode, Outcome.ERROR)]:
        return finding("junk", "failed", f"{len(errors)} {of_all} ended in an error, not a fail. {_why(errors[0])}")
    right = {episode.task.id: _reward(episode) for episode in solved if episode.replies}
    if tempting := [each for each in junk if each.task.id in right and _reward(each) >= right[each.task.id]]:
        return finding("junk", "warning", f"{len(tempting)} {of_all} earned as much as the right answer.")
    best = max(map(_reward, junk), default=0)
    return finding("junk", "passed", f"None {of_all} passed." + (f" The best earned {best:.3g}." if best > 0 else ""))


def _near_misses(hosted: HostedEnvironment, solved: list[HostedEpisode]) -> Finding:
    """Only a warning, since a tolerance or a pattern may be meant to let such an answer pass."""
    right = [each for each in solved if _is(each, Outcome.PASSED) and len(each.replies) == 1 and each.replies[0].text]
    trials = [(episode.task, replace(episode.replies[0], truncated=True)) for episode in right]
    for episode in right:
        if re.fullmatch(r"-?\d+", expected := episode.task.expected) and int(expected[:20]):
            trials.append((episode.task, Reply(episode.replies[0].text.replace(expected, f"{expected}71"))))
    if not trials:
        return finding("near", "skipped", "No task is known to be solved by one reply in text.")
    played = recite(hosted, [task for task, _ in trials], [[reply] for _, reply in trials])
    of_all = f"of {len(played)} right answers that were cut off, or had digits added,"
    if passed := sum(_is(episode, Outcome.PASSED) for episode in played):
        return finding("near", "warning", f"{passed} {of_all} passed.")
    return finding("near", "passed", f"None {of_all} passed.")


def _constant_answers(hosted: HostedEnvironment, solved: list[HostedEpisode], limit: float) -> Finding:
    """Plays the commonest right answers on every task. This also finds a grader that ignores the question."""
    tasks = [episode.task for episode in solved]
    commonest = Counter(tuple(episode.replies) for episode in solved if episode.replies).most_common(CONSTANTS_TRIED)
    if not commonest or len(tasks) < 2:
        return finding("constant", "skipped", "Too few right answers are known to try one on other tasks.")
    passed, replies = max(((_passes(hosted, tasks, each), each) for each, _ in commonest), key=lambda pair: pair[0])
    share = passed / len(tasks)
    if passed < 2 or share < CONSTANT_WARNING:
        return finding("constant", "passed", f"The best constant answer tried passed {passed} of {len(tasks)} tasks.")
    detail = f"Always answering {_said(replies)} passed {passed} of {len(tasks)} tasks ({share:.0%})."
    return finding(
        "constant", "failed" if share >= limit and len(tasks) >= MIN_TASKS_FOR_A_SHARE else "warning", detail
    )


def _passes(hosted: HostedEnvironment, tasks: list[Task], replies: Sequence[Reply]) -> int:
    return sum(_is(episode, Outcome.PASSED) for episode in recite(hosted, tasks, [replies] * len(tasks)))


def _is(episode: HostedEpisode, *outcomes: Outcome) -> bool:
    return episode.ending.outcome in outcomes


def _reward(episode: HostedEpisode) -> float:
    return episode.ending.reward or 0.0


def _why(episode: HostedEpisode) -> str:
    return f"For one: {episode.ending.reason:.300}"


def _said(replies: Sequence[Reply]) -> str:
    words = [reply.text or " ".join(call["function"]["name"] for call in reply.tool_calls) for reply in replies]
    text = " / ".join(dict.fromkeys(words))
    return repr(text if len(text) <= 40 else f"{text[:40]}…")


@dataclass
class _TaskCount:
    tasks: dict[str, Task] = field(default_factory=dict)
    draws: int = 0
    # Whether the stream ended.
    whole: bool = False


def _count_tasks(stream: Iterable[Task], seconds: float) -> _TaskCount:
    counted, began = _TaskCount(), None
    for task in stream:
        # The first task also waits for the environment to open.
        began = began or time.monotonic()
        counted.draws += 1
        counted.tasks.setdefault(task.id, task)
        if counted.draws == MAX_DRAWS or (counted.draws >= MIN_DRAWS and time.monotonic() > began + seconds):
            return counted
    counted.whole = True
    return counted


def _enough_tasks(counted: _TaskCount) -> Finding:
    count = len(counted.tasks)
    detail = (
        f"It has {count:,} distinct tasks."
        if counted.whole
        else f"{counted.draws:,} draws gave {count:,} distinct tasks."
    )
    if count < 2:
        return finding("distinct", "failed", f"{detail} That leaves none to hold out.")
    if count < ENOUGH_TASKS and (counted.whole or count < counted.draws / 2):
        return finding("distinct", "warning", f"{detail} A comparison on so few can show only a very large effect.")
    return finding("distinct", "passed", detail)


def _determinism(hosted: HostedEnvironment, counted: _TaskCount, played: list[HostedEpisode]) -> Finding:
    """Asks a new process for the same tasks and the same judgements."""
    hosted.close()
    # Backwards, so that what one episode leaves behind for the next shows too.
    played = played[::-1] if hosted.traits.deterministic else []
    differing = sum(
        _trajectory(one) != _trajectory(other) for one, other in zip(played, replay(hosted, played), strict=True)
    )
    first: list[Task] = list(counted.tasks.values())[: min(COMPARED_TASKS, max(len(counted.tasks) // 2, 1))]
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


def _trajectory(episode: HostedEpisode) -> object:
    return episode.messages, episode.rewards, episode.ending.outcome, episode.ending.reward
