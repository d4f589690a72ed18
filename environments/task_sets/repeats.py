"""Leaves out repeated tasks, and whatever would let a run train on a held-out task."""

import hashlib
from dataclasses import dataclass

from environments.episodes import Split
from environments.task_sets.report import Report
from environments.task_sets.stored import StoredTask
from environments.task_sets.table import Unreadable, quoted
from runs.protocol.text import loosely

MANY_CONFLICTS = 0.05
# Of copies in several splits, the one in the earliest of these stays.
_PRECEDENCE = [Split.HELD_OUT, Split.VALIDATION, Split.QUALIFICATION, Split.TRAINING, None]


@dataclass(slots=True)
class Candidate:
    task: StoredTask
    place: str
    # Both are hashes of the opening. The family's ignores case, spacing and typography, and a family shares one split.
    identity: str
    family: str

    @classmethod
    def of(cls, task: StoredTask, place: str) -> "Candidate":
        text = task.task().text
        return cls(task, place, _hash(text), _hash(loosely(text)))


def distinct(candidates: list[Candidate], report: Report) -> list[Candidate]:
    leaders: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda each: _PRECEDENCE.index(each.task.split)):
        leaders.setdefault(candidate.family, candidate)
    kept: dict[str, Candidate] = {}
    for candidate in candidates:
        leader, place = leaders[candidate.family], candidate.place
        if leader.task.split is not candidate.task.split:
            if leader.task.split is Split.HELD_OUT:
                report.overlap.add(f"{place} repeats {_lower(leader.place)}, which is held out.")
            else:
                report.duplicates.add(f"{place} repeats {_lower(leader.place)}.")
        elif (first := kept.setdefault(candidate.identity, candidate)) is not candidate:
            _report_repeat(candidate, first, report)
    return list(kept.values())


def check_conflicts(candidates: list[Candidate], report: Report) -> None:
    """A few prompts with two answers are slips. Many mean that what tells the questions apart is not in the prompt."""
    firsts: dict[str, Candidate] = {}
    pairs = ((firsts.setdefault(each.identity, each), each) for each in candidates)
    conflicts = [(first, repeat) for first, repeat in pairs if first.task.answer != repeat.task.answer]
    share = len(conflicts) / max(len(candidates), 1)
    if report.mapping.skip_conflicts or share < (MANY_CONFLICTS if len(conflicts) > 1 else 1 / 4):
        return
    first, repeat = conflicts[0]
    columns, answer = repeat.task.columns, (report.mapping.answer or "").partition(".")[0]
    differing = [name for name in columns if name != answer and columns[name] != first.task.columns.get(name)]
    hint = f" These two differ in {', '.join(differing[:10])}." * bool(differing)
    raise Unreadable(
        f"{len(conflicts):,} of {len(candidates):,} rows repeat a prompt with another answer, as "
        f"{_lower(repeat.place)} repeats {_lower(first.place)}.{hint} "
        "Add what tells them apart to the prompt, or skip conflicts.",
        "prompt" if differing else "skip_conflicts",
    )


def _report_repeat(repeat: Candidate, first: Candidate, report: Report) -> None:
    sentence = f"{repeat.place} repeats {_lower(first.place)}"
    if repeat.task.answer == first.task.answer:
        report.duplicates.add(f"{sentence}.")
    else:
        report.conflicts.add(f"{sentence}, with {quoted(repeat.task.answer)} in place of {quoted(first.task.answer)}.")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _lower(place: str) -> str:
    return place[0].lower() + place[1:]
