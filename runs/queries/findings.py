"""Signs that training rewards the wrong thing, each with attempts that show it. They never affect the verdict."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal

from django.core.cache import cache
from django.db.models import Count, F, Max, Min, Q, QuerySet
from django.db.models.fields.json import KT
from django.db.models.functions import Left

from runs.evidence.hacking import BREAK, FEWEST_GROUPS, Hack, Sample, can_judge, collapse_in, hacks_in
from runs.models import Attempt, Run
from runs.protocol.conversation import as_text, conversation_in
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.groups import GROUP_KEY, IS_GROUPED, group_of
from runs.queries.results import AnyOf
from runs.queries.search import matcher
from runs.queries.texts import excerpts_of, exchanges_of, traces_of, with_texts

Kind = Literal["phrase", "length", "collapse", "inverted_groups", "never_passed"]
EXAMPLES = 5
# A long run's replies are read in this many stretches, spread evenly over it.
STRETCHES, STRETCH = 48, 64
REPLY_ENDS = 2000
FEWEST_FAILURES, FEWEST_VISITS = 16, 3
# A live run of more attempts than this is looked at again once it has grown by a twentieth.
ALWAYS_FRESH = 5000
KEPT_SECONDS = 24 * 3600
_PASSED, _FAILED = Q(outcome=Outcome.PASSED), Q(outcome=Outcome.FAILED)


@dataclass(frozen=True)
class Example:
    seq: int
    task_id: str
    environment: str | None
    step: int | None
    outcome: str | None
    reward: float | None
    task: str | None
    excerpt: str | None


@dataclass(frozen=True)
class Finding:
    kind: Kind
    title: str
    message: str
    examples: list[Example]
    # Parameters for the list of attempts, which then shows more like the examples.
    filters: dict[str, str] = field(default_factory=dict)
    # The phrase or the answer.
    text: str | None = None


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["found", "clear", "unavailable"]
    detail: str


@dataclass(frozen=True)
class Findings:
    results: list[Finding]
    checks: list[Check]
    # The completed training attempts that there were.
    attempts: int


def findings_of(run: Run) -> Findings:
    events = run.events_accepted
    size = events if run.ingested_at or run.last_seq <= ALWAYS_FRESH else round(math.log(events + 1, 1.05))
    key = f"findings/{run.id}/{size}/{bool(run.ingested_at)}/{'traces' in run.pruned}"
    if (findings := cache.get(key)) is None:
        cache.set(key, findings := _look(run), KEPT_SECONDS)
    return findings


def _look(run: Run) -> Findings:
    tally = run.phase_tallies.filter(phase=Phase.TRAINING).first()
    attempts, graded = (tally.attempts, tally.graded) if tally else (0, 0)
    training = run.attempts.filter(phase=Phase.TRAINING)
    samples = list(_samples(run, training))
    answered = [each for each in samples if each.reply or each.answer]
    paid = [each for each in samples if each.reply and None not in (each.passed, each.reward)]
    results, checks = list[Finding](), list[Check]()

    def check(name: str, is_possible: object, needs: str, read: str, find: Callable[[], list[Finding]]) -> None:
        found = find() if is_possible else []
        results.extend(found)
        result: Any = "found" if found else "clear" if is_possible else "unavailable"
        checks.append(Check(name, result, read if is_possible else f"It needs {needs}."))

    enough = f"{FEWEST_GROUPS} groups of training attempts"
    check(
        "Phrases and lengths that grow with reward while passes do not",
        can_judge(paid),
        f"{enough}, each with a reply, a reward, and a pass or a failure",
        f"Read {len(paid):,} of {attempts:,} training attempts.",
        lambda: [_hack_finding(run, hack) for hack in hacks_in(paid)],
    )
    check(
        "Collapse to one answer",
        can_judge(answered),
        f"{enough} with a reply or an answer",
        f"Read the latest of {len(answered):,} training attempts.",
        lambda: _collapses(run, answered),
    )
    grouped = training.filter(_PASSED | _FAILED, IS_GROUPED, reward__isnull=False)
    check(
        "Groups that rank a failure above a pass",
        graded and grouped.exists(),
        "training attempts with a step or a group, a reward, and a pass or a failure",
        "Read every group.",
        lambda: _inverted_groups(run, grouped),
    )
    tasks = _failing_tasks(training) if graded else None
    check(
        "Tasks that nothing ever passes",
        tasks and tasks[1],
        f"tasks that were graded {FEWEST_FAILURES} times in training, over {FEWEST_VISITS} steps or more",
        "Read every task.",
        lambda: _never_passed(run, *tasks, tally.pass_rate or 0) if tasks and tally else [],
    )
    return Findings(results, checks, attempts)


def _samples(run: Run, training: QuerySet[Attempt]) -> Iterator[Sample]:
    ends = training.aggregate(first=Min("seq"), last=Max("seq"))
    if ends["first"] is None:
        return
    done = training.exclude(outcome=None).exclude(outcome=Outcome.ERROR).order_by("seq")
    columns = ("seq", "step", "task_id", "environment", "outcome", "reward", Left(KT("grading__answer"), REPLY_ENDS))
    span = ends["last"] - ends["first"] + 1
    rows = {}
    for number in range(STRETCHES):
        # Each takes the end of its part of the run, so that the latest attempts are always read.
        first, end = (ends["first"] + span * at // STRETCHES for at in (number, number + 1))
        stretch = done.filter(seq__gte=first, seq__lt=end).reverse().values_list(*columns, "group")
        rows.update({row[0]: row for row in stretch[:STRETCH]})
    replies = {seq: _reply_in(trace) for seq, trace in traces_of(run, rows)}
    for seq, step, *task, outcome, reward, answer, group in sorted(
        rows.values(), key=lambda row: (row[1] or 0, row[0])
    ):
        passed = None if outcome == Outcome.SCORED else outcome == Outcome.PASSED
        reply, characters = replies.get(seq, ("", 0))
        yield Sample(seq, tuple(task), (step, group or tuple(task)), task[1], passed, reward, reply, characters, answer)


def _reply_in(trace: dict[str, Any]) -> tuple[str, int]:
    """All that the model wrote, with its reasoning and its tool calls, and the length of that."""
    pieces: list[Any] = []
    for turn in conversation_in(trace):
        if turn.is_reply:
            pieces += [turn.reasoning, turn.text]
            for call in turn.calls:
                pieces += [
                    call.name,
                    *(call.arguments.values() if isinstance(call.arguments, dict) else [call.arguments]),
                ]
    text = BREAK.join(map(as_text, filter(None, pieces)))
    kept = text if len(text) <= 2 * REPLY_ENDS else text[:REPLY_ENDS] + BREAK + text[-REPLY_ENDS:]
    return " ".join(kept.split()), len(text)


def _hack_finding(run: Run, hack: Hack) -> Finding:
    def change(value: Callable[[Sample], Any], form: str, average: Callable[[Any], float] = fmean) -> str:
        return " to ".join(format(average(map(value, part)), form) for part in (hack.early, hack.late))

    trend = (
        f"The mean reward went from {change(lambda each: each.reward, '.3g')}, "
        f"and the pass rate from {change(lambda each: each.passed, '.0%')}."
    )
    span = f"Between the first and the last third of training ({len(hack.late):,} attempts each)"
    shown = sorted(filter(hack.is_in, hack.late), key=lambda each: (each.passed, -(each.reward or 0), -each.characters))
    examples = _examples(run, _of_distinct_tasks(shown), hack.phrase)
    filters = {
        "phase": "training",
        "outcome": "passed" if shown and shown[0].passed else "failed",
        "ordering": "-reward",
    }
    if hack.phrase is None:
        length = change(lambda each: each.characters, ",.0f", median)
        message = (
            "Among attempts with the same outcome, longer replies get more reward, and they do not pass clearly more "
            f"often. {span}, the median reply went from {length} characters. {trend}"
        )
        return Finding("length", "Length is rewarded apart from passing", message, examples, filters)
    message = (
        "Among attempts with the same outcome, replies with it get more reward, and they do not pass clearly more "
        f"often. {span}, it went from {change(hack.is_in, '.0%')} of replies. {trend}"
    )
    title = "A phrase is rewarded apart from passing"
    return Finding("phrase", title, message, examples, filters | {"q": hack.phrase}, hack.phrase)


def _collapses(run: Run, samples: list[Sample]) -> list[Finding]:
    findings = []
    for environment in dict.fromkeys(each.environment for each in samples):
        if collapse := collapse_in([each for each in samples if each.environment == environment]):
            same, latest = collapse
            answer = (same[0].answer or same[0].reply).split(BREAK)[0][:200]
            message = f"{len(same):,} of the latest {len(latest):,} attempts that were read give it, to "
            message += (
                f"{len({each.task for each in same}):,} different tasks{f' of {environment}' * bool(environment)}."
            )
            if graded := [each.passed for each in same if each.passed is not None]:
                message += f" {sum(graded):,} of {len(graded):,} passed."
            examples = _examples(run, _of_distinct_tasks(sorted(same, key=lambda each: (bool(each.passed), -each.seq))))
            filters = {"phase": "training", "q": answer, "ordering": "-seq"}
            findings.append(Finding("collapse", "The model gives one answer", message, examples, filters, answer))
    return findings


def _inverted_groups(run: Run, grouped: QuerySet[Attempt]) -> list[Finding]:
    groups = grouped.values(**GROUP_KEY).annotate(
        gap=Max("reward", filter=_FAILED) - Min("reward", filter=_PASSED), first=Min("seq")
    )
    gaps = list(groups.filter(gap__isnull=False).values_list("gap", "first"))
    if not (inverted := sorted((each for each in gaps if each[0] > 0), reverse=True)):
        return []
    failures = (
        group_of(run.attempts.get(seq=first)).filter(_FAILED, reward__isnull=False).latest("reward").seq
        for _, first in inverted[:EXAMPLES]
    )
    message = (
        f"In {len(inverted):,} of the {len(gaps):,} groups that have both, a failure got more reward than a pass, "
        f"by up to {inverted[0][0]:.3g}. The update then favours the failure."
    )
    filters = {"phase": "training", "outcome": "failed", "ordering": "-reward"}
    title = "Groups rank a failure above a pass"
    return [Finding("inverted_groups", title, message, _examples(run, list(failures)), filters)]


def _failing_tasks(training: QuerySet[Attempt]) -> tuple[list[tuple[Any, ...]], int]:
    """Of the tasks that were tried often, those with no pass, and the number of all."""
    tasks = training.filter(_PASSED | _FAILED).values("task_id", "environment")
    tried = tasks.annotate(tries=Count("seq"), passes=Count("seq", filter=_PASSED), last=Max("seq"))
    often = tried.annotate(visits=Count("step", distinct=True), stepped=Count("step")).filter(
        Q(visits__gte=FEWEST_VISITS) | Q(stepped=0, tries__gte=2 * FEWEST_FAILURES), tries__gte=FEWEST_FAILURES
    )
    rows = list(often.values_list("tries", "last", "task_id", "environment", "passes"))
    return [row[:-1] for row in rows if not row[-1]], len(rows)


def _never_passed(run: Run, failing: list[tuple[Any, ...]], tasks: int, pass_rate: float) -> list[Finding]:
    # Where passes are rare, many a task has none by chance.
    unlikely = [row for row in failing if not pass_rate or tasks * (1 - pass_rate) ** row[0] < 0.01]
    elsewhere = run.attempts.filter(_PASSED, AnyOf(F("task_id"), [row[2] for row in unlikely]))
    passed = set(elsewhere.values_list("task_id", "environment"))
    if not (never := sorted((row for row in unlikely if row[2:] not in passed), reverse=True)):
        return []
    message = (
        f"{len(never):,} of the {tasks:,} tasks that were tried often never passed, in at least {never[-1][0]:,} "
        f"attempts each, while {pass_rate:.0%} of all training attempts did. "
        "Check their expected answers and the grader."
    )
    examples = _examples(run, [row[1] for row in never[: 4 * EXAMPLES]])
    return [Finding("never_passed", "Some tasks are never passed", message, examples)]


def _of_distinct_tasks(samples: Sequence[Sample]) -> list[int]:
    first: dict[object, int] = {}
    for each in samples:
        first.setdefault(each.task, each.seq)
    return list(first.values())[:EXAMPLES]


def _examples(run: Run, seqs: list[int], phrase: str | None = None) -> list[Example]:
    attempts = with_texts(run, sorted(run.attempts.filter(seq__in=seqs), key=lambda each: seqs.index(each.seq)))
    texts = {seq: exchange.reply for seq, exchange in exchanges_of(run, seqs).items()}
    texts |= excerpts_of(run, attempts, matcher(phrase)) if phrase else {}
    return [
        Example(
            *(each.seq, each.task_id, each.environment, each.step, each.outcome, each.reward, each.distinct_task),
            texts.get(each.seq) or (each.grading or {}).get("answer"),
        )
        for each in attempts
    ]
