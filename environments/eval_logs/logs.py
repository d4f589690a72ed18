"""Reads a folder of evaluation logs as a run's events: finds the logs, chooses the score, and numbers the attempts."""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from environments.eval_logs import inspect_ai, lm_eval, verifiers
from environments.eval_logs.samples import Json, NotALog, Sample, Score, check_size, decoded, lines
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import MAX_GRADING_CHARACTERS, storable_text
from runs.protocol.vocabulary import Outcome, Phase, phase_in

# Of an archive, without the shadow files that macOS adds.
WANTED = re.compile(r"(.*/)?(?!\._)[^/]+\.(eval|json|jsonl)", re.DOTALL | re.IGNORECASE)
MAX_MIB = 8 * 1024
LISTED = 30
NO_LOG = (
    "No results were found. Give Inspect's .eval or .json log, verifiers' traces.jsonl or results.jsonl, "
    "or the samples_….jsonl that lm-eval writes with --log_samples."
)


class WhichScore(NotALog):
    def __init__(self, finding: str, choices: Sequence[str], *, is_unknown: bool = False) -> None:
        super().__init__(f"{finding} Which one counts: {_either(choices)}?")
        self.finding, self.choices, self.is_unknown = finding, choices, is_unknown


class _Task:
    """All that is kept in memory of one dataset's samples."""

    def __init__(self) -> None:
        # The scores that have a number somewhere, and whether each is only ever 0 or 1.
        self.binary: dict[str, bool] = {}
        self.scores_by_file: dict[str, set[str]] = defaultdict(set)
        self.main_score: str | None = None
        self.score = ""
        # By phase and task id: its file, and the rows there that have this content.
        self.rows: dict[tuple[Phase, str], tuple[str, set[str]]] = {}

    def add(self, sample: Sample, phase: Phase, file: str) -> None:
        self.main_score = sample.source.main_score
        for name, score in sample.scores.items():
            if score.value is not None and not sample.error:
                self.binary[name] = self.binary.get(name, True) and score.value in (0, 1)
                self.scores_by_file[file].add(name)
        first, rows = self.rows.setdefault((phase, sample.task_id), (file, set()))
        if first != file:
            raise NotALog(f"It has the same tasks as {first}. Import one of the two, or give one as the baseline.")
        rows.add(sample.row)

    def matching(self, wanted: str) -> list[str]:
        """lm-eval's `metric,filter` can be named by either half."""
        return [wanted] if wanted in self.binary else [name for name in self.binary if wanted in name.split(",")]

    def choose(self, name: str, wanted: Sequence[str]) -> None:
        if not self.binary:
            raise NotALog(f"No sample of {name} has a score that is one number, where higher is better.")
        named = next(filter(None, map(self.matching, wanted)), None)
        choices = named or ([self.main_score] if self.main_score in self.binary else list(self.binary))
        if len(choices) > 1:
            raise WhichScore(f"There are several scores in {name}.", choices)
        self.score = str(choices[0])
        if lacking := [file for file, names in self.scores_by_file.items() if self.score not in names]:
            raise NotALog(f"{lacking[0]} has no score named {self.score}, and both sides must be scored alike.")


class Logs:
    """Logs under a folder named for a phase are of that phase. Samples wait in the file `spool`, to save memory."""

    def __init__(self, root: Path, spool: Path, phase: Phase, scores: Sequence[str]) -> None:
        self._spool, self._count = spool, 0
        self._tasks: dict[str, _Task] = defaultdict(_Task)
        self._models: dict[Phase, str] = {}
        self.tools: set[str] = set()
        self.settings: dict[str, list[Any]] = {}
        with spool.open("wb") as out:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                file = storable_text(path.relative_to(root).as_posix())
                side = phase_in(path.relative_to(root).parts[:-1], phase)
                try:
                    for sample in _read(path):
                        self._note(sample, side, file)
                        pickle.dump((side, sample), out)
                        if out.tell() > MAX_MIB * MEBIBYTE:
                            raise NotALog(f"Unpacked, the samples are larger than {MAX_MIB:,} MiB.")
                except NotALog as error:
                    raise NotALog(f"{file}: {error}") from None
        self._choose(scores)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(self._models[phase] for phase in Phase if phase in self._models))

    @property
    def tasks(self) -> list[str]:
        return [name for name in self._tasks if name]

    @property
    def scored_by(self) -> list[str]:
        return sorted({task.score for task in self._tasks.values()})

    def events(self) -> Iterator[Json]:
        numbers = Counter[tuple[str, ...]]()
        with self._spool.open("rb") as file:
            for phase, sample in (pickle.load(file) for _ in range(self._count)):
                task, task_id = self._tasks[name := _task_name(sample)], sample.task_id
                if any(len(task.rows.get((each, task_id), ("", ()))[1]) > 1 for each in Phase):
                    task_id += f"#{sample.row[:15]}"
                numbers[key := (phase, name, task_id)] += 1
                yield {
                    "kind": "task_completed",
                    "phase": phase.value,
                    "environment": name if len(self._tasks) > 1 else None,
                    "task_id": task_id,
                    "attempt": sample.attempt or numbers[key],
                    **sample.fields,
                    **_result(sample, task),
                }

    def _note(self, sample: Sample, phase: Phase, file: str) -> None:
        source = sample.source
        if source.model and (first := self._models.setdefault(phase, source.model)) != source.model:
            raise NotALog(
                f"It is of {source.model}, and other results are of {first}. "
                "Import each model by itself, or give one as the baseline."
            )
        self._tasks[_task_name(sample)].add(sample, phase, file)
        self.tools.add(source.tool)
        for name, value in source.settings.items():
            if value not in (known := self.settings.setdefault(name, [])) and len(known) < LISTED:
                known.append(value)
        self._count += 1

    def _choose(self, wanted: Sequence[str]) -> None:
        if not self._count:
            raise NotALog(NO_LOG)
        choices = list(dict.fromkeys(name for task in self._tasks.values() for name in task.binary))
        for name in wanted:
            if choices and not any(task.matching(name) for task in self._tasks.values()):
                raise WhichScore(f"No score is named {name}.", choices, is_unknown=True)
        for name, task in self._tasks.items():
            task.choose(name or "these results", wanted)


def _read(path: Path) -> Iterator[Sample]:
    """By content, since files get renamed. JSON of any other shape is passed over, as the tools' summaries are."""
    if inspect_ai.is_eval(path):
        return inspect_ai.read_eval(path)
    if path.suffix.lower() == ".eval":
        raise NotALog("It is not an Inspect log, or it is cut short.")
    where, _, line = next(lines(path), ("", 0, b"{}"))
    try:
        first = decoded(line, where)
    except NotALog:
        if path.suffix.lower() == ".jsonl":
            raise
        check_size(path.stat().st_size)
        first = decoded(path.read_bytes())
    keys = first.keys() if isinstance(first, dict) else set()
    if keys >= {"eval", "plan"}:
        return inspect_ai.read_json(first)
    if keys >= {"doc_id", "resps"}:
        return lm_eval.read_samples(path)
    if keys >= {"task", "traces"}:
        return verifiers.read_traces(path)
    if keys >= {"completion", "reward"}:
        return verifiers.read_results(path)
    if path.name.startswith(("samples_", "results.jsonl", "traces.jsonl")):
        raise NotALog("It is empty, or its first line is not a result in a known format.")
    return iter(())


def _task_name(sample: Sample) -> str:
    return (sample.source.task or "").encode()[:200].decode(errors="ignore")


def _result(sample: Sample, task: _Task) -> Json:
    score = sample.scores.get(task.score, Score(None))
    if sample.error or score.value is None:
        unscored = f"{task.score} gave this sample no score. {score.reason or ''}".strip()
        return {"outcome": Outcome.ERROR, "message": sample.error or unscored}
    # No threshold is guessed for partial credit.
    outcome = Outcome.SCORED if not task.binary[task.score] else Outcome.PASSED if score.value else Outcome.FAILED
    result: Json = {"outcome": outcome, "reward": score.value}
    if len(sample.scores) > 1:
        result["reward_parts"] = {name: each.value for name, each in sample.scores.items()}
    if score.reads_answer:
        texts = {"task": sample.question, "expected": sample.expected, "answer": score.answer, "reason": score.reason}
        grading = {name: text and text[:MAX_GRADING_CHARACTERS] for name, text in texts.items()}
        return result | {"grading": grading | {"truncated": sample.truncated}}
    # A grading with no answer would say that none could be read.
    verifier = {name: text for name, text in {"expected": sample.expected, "reason": score.reason}.items() if text}
    return result | {"verifier": verifier or None, "grading": {"truncated": True} if sample.truncated else None}


def _either(names: Sequence[str]) -> str:
    quoted = [f'"{name[:200]}"' for name in names[:LISTED]] + ["another"] * (len(names) > LISTED)
    return f"{', '.join(quoted[:-1])} or {quoted[-1]}" if len(quoted) > 1 else quoted[0]
