"""Tries a grader on many replies, and finds where it disagrees with the outcomes that are known."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from environments.episodes import Traits
from environments.graders import Grade, Grader, Submission
from environments.graders.composed import most_seconds, open_grader
from environments.graders.judge import Judge
from environments.graders.reading import with_thinking_opened
from environments.graders.spec import GraderSpec
from environments.host import process
from environments.host.process import OPENING_SECONDS, HostProcess
from environments.task_sets.options import Options
from environments.task_sets.stored import StoredTask
from environments.task_sets.suggestion import suggest_grader
from environments.task_sets.table import text_of
from runs.protocol.endpoints import CONCURRENCY, Chat
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import Outcome
from teams.refusals import Refused
from teams.validation import validated

EXAMPLE = '{"reply": "It is 12.", "expected": "12", "outcome": "passed"}'
KNOWN_OUTCOMES = (Outcome.PASSED, Outcome.FAILED, Outcome.ERROR)
NO_SANDBOX = f"This grader executes code, so it needs a sandbox. {process.NO_SANDBOX}"

# A line's number, and its JSON.
Line = tuple[int, Any]
Tokenize = Callable[[str], list[int] | None]


@dataclass(frozen=True)
class Sample:
    line: int
    submission: Submission
    grader: GraderSpec
    known: Outcome | None

    @property
    def given(self) -> dict[str, Any]:
        return {"line": self.line, "reply": self.submission.reply, "expected": self.submission.expected}

    def result(self, grade: Grade) -> dict[str, Any]:
        return self.given | {"known": self.known} | vars(grade)


def read_lines(content: bytes) -> list[Line]:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = content[: error.start].count(b"\n") + 1
        raise Refused(f"Line {number:,} is not UTF-8. Save the file as UTF-8.", "replies") from None
    lines = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            lines += [(number, json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}, at character {error.colno}" if isinstance(error, json.JSONDecodeError) else "too long"
            )
            raise _bad_line(number, f"is not JSON ({cause})") from None
    return lines


def read_samples(lines: Sequence[Line], grader: GraderSpec | None) -> list[Sample]:
    """A line's own grader comes first, then `grader`, and then the one that an import of these answers suggests."""
    if not lines:
        raise Refused(f"There are no replies. Give one JSON object on each line, such as {EXAMPLE}", "replies")
    submissions = [_submission(number, row) for number, row in lines]
    ungraded = (each for each, (_, row) in zip(submissions, lines, strict=True) if row.get("grader") is None)
    grader = grader or suggest_grader([StoredTask("", each.expected) for each in ungraded], Options(), None)
    parsed = cache(lambda text: checked_grader(json.loads(text)))
    samples = []
    for (number, row), submission in zip(lines, submissions, strict=True):
        try:
            own = grader if row.get("grader") is None else parsed(json.dumps(row["grader"]))
        except Refused as refusal:
            raise Refused(f"Line {number:,} has a grader that is not valid: {refusal.message}", "replies") from None
        if own is None:
            raise _bad_line(number, "has no expected answer, and no grader that needs none")
        if row.get("expected") is None and own.deciding != [each for each in own.deciding if each in own.judges]:
            raise _bad_line(number, "has no expected answer")
        if (known := row.get("outcome")) not in (None, *KNOWN_OUTCOMES):
            raise _bad_line(number, f"has the outcome {json.dumps(known):.40}, and not passed, failed or error")
        samples.append(Sample(number, submission, own, known and Outcome(known)))
    return samples


def checked_grader(fields: object) -> GraderSpec:
    if not isinstance(fields, dict):
        raise Refused('A grader is an object, as in a recipe: {"parts": [{"kind": "numeric"}]}.', "grader")
    grader = validated(GraderSpec, fields if fields.keys() & {"kind", "parts"} else {"kind": "composed", **fields})
    if grader.kind == "environment":
        raise Refused("An environment's own grader judges only its own episodes. Choose another.", "grader")
    return grader


def _submission(number: int, row: Any) -> Submission:
    if not isinstance(row, dict):
        raise _bad_line(number, "is not a JSON object")
    reply, expected = row.get("reply"), row.get("expected")
    if not isinstance(reply, str):
        raise _bad_line(number, "has no reply" if reply is None else "has a reply that is not text in quotes")
    expected = "" if expected is None else expected
    try:
        text = text_of(expected)
    except RecursionError:
        raise _bad_line(number, "has an expected answer that is nested too deeply") from None
    # Only a Python function or a judge reads the rest.
    prompt, columns, ids = row.get("prompt", ""), row.get("columns"), row.get("completion_ids")
    is_chat = isinstance(prompt, list) and all(isinstance(each, dict) and "content" in each for each in prompt)
    return Submission(
        with_thinking_opened(storable_text(reply)),
        text,
        messages=prompt if is_chat else [{"role": "user", "content": prompt if isinstance(prompt, str) else ""}],
        columns=({} if isinstance(expected, str) else {"answer": expected})
        | (columns if isinstance(columns, dict) else {}),
        token_ids=ids if isinstance(ids, list) else None,
    )


def _bad_line(number: int, problem: str) -> Refused:
    return Refused(f"Line {number:,} {problem}. Each line is like {EXAMPLE}", "replies")


def runs_code(samples: Iterable[Sample]) -> bool:
    return any(most_seconds(sample.grader) for sample in samples)


def grade_samples(
    samples: Sequence[Sample], inputs: Path | None = None, tokenize: Tokenize | None = None, judges: Chat | None = None
) -> Generator[dict[str, Any], None, None]:
    """Each reply alone, as training grades it. A grader with a judge needs `judges`."""

    def result(sample: Sample, grade: Grade) -> dict[str, Any]:
        return sample.result(Judge(sample.grader, judges).of_submission(grade, sample.submission) if judges else grade)

    with closing(_grades(samples, inputs, tokenize)) as grades, ThreadPoolExecutor(CONCURRENCY) as pool:
        yield from pool.map(result, samples, grades) if judges else map(result, samples, grades)


def _grades(samples: Sequence[Sample], inputs: Path | None, tokenize: Tokenize | None) -> Generator[Grade, None, None]:
    """Without the judges. A grader that executes code runs in the sandbox."""
    is_hosted = runs_code(samples) and process.is_available()
    host = HostProcess(Traits(executes_replies=True), confine=True, inputs=inputs) if is_hosted else None
    graders: dict[int, Grader | None] = {}
    try:
        for sample in samples:
            spec, submission = sample.grader, sample.submission
            if not most_seconds(spec):
                grader = graders[id(spec)] = graders.get(id(spec)) or open_grader(spec)
                assert grader is not None
                yield grader.grade(submission)
            elif host is None:
                yield Grade(Outcome.ERROR, None, None, NO_SANDBOX)
            else:
                if tokenize and spec.files and submission.token_ids is None:
                    submission = replace(submission, token_ids=tokenize(submission.reply))
                yield _hosted_grade(host, spec, submission)
    finally:
        if host:
            host.end(timeout=0)


def _hosted_grade(host: HostProcess, spec: GraderSpec, submission: Submission) -> Grade:
    seconds = OPENING_SECONDS + most_seconds(spec)
    answer = host.call("grade", {"grader": spec.model_dump(mode="json"), "submission": submission}, seconds)
    if "error" in answer:
        return Grade(Outcome.ERROR, None, None, answer["error"])
    return Grade(**answer["value"] | {"outcome": Outcome(answer["value"]["outcome"])})


def disagreements(results: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the errors, which need a look even where no outcome is known. False passes do most harm, so they lead."""
    found = [each for each in results if each["outcome"] != (each["known"] or _unless_error(each["outcome"]))]
    return sorted(found, key=lambda each: each["outcome"] != Outcome.PASSED)


def _unless_error(outcome: str) -> str | None:
    return None if outcome == Outcome.ERROR else outcome


def tally(results: Sequence[dict[str, Any]]) -> dict[str, int]:
    outcomes = Counter(each["outcome"] for each in results)
    pairs = [(each["known"], each["outcome"]) for each in results if each["known"]]
    wrong = Counter(outcome for known, outcome in pairs if known != outcome)
    return {
        "replies": len(results),
        "passed": outcomes[Outcome.PASSED],
        "failed": outcomes[Outcome.FAILED],
        "errors": outcomes[Outcome.ERROR],
        "known": len(pairs),
        "agreed": len(pairs) - wrong.total(),
        "false_passes": wrong[Outcome.PASSED],
        "false_failures": wrong[Outcome.FAILED],
    }


def kappa(results: Iterable[dict[str, Any]]) -> float | None:
    """Cohen's: agreement beyond chance, where both sides say passed or failed. None if neither ever varies."""
    decided = (Outcome.PASSED, Outcome.FAILED)
    pairs = [
        (each["known"], each["outcome"]) for each in results if each["known"] in decided and each["outcome"] in decided
    ]
    known, given = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
    by_chance, agreed = sum(known[each] * given[each] for each in decided), sum(one == other for one, other in pairs)
    room = len(pairs) ** 2 - by_chance
    return (agreed * len(pairs) - by_chance) / room if room else None
