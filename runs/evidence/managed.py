"""Checks a managed run's results against its job's manifest."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import fsum, isfinite

from runs.evidence.comparison import Comparison, CutOff, EnvironmentRow, Sampling, Unavailable, WarmStartScore
from runs.evidence.pairing import Pairing, pair
from runs.evidence.record import Record
from runs.evidence.sides import Side, key_of, split_key, task_key
from runs.evidence.verdict import gain_of
from runs.evidence.wording import counted, some_of
from runs.protocol.manifest import (
    GRADING_RULES,
    CandidateRecord,
    Conditions,
    JobManifest,
    ResultRow,
    ResultsDigest,
    WarmStartRecord,
)
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import HELD_OUT_PHASES, Outcome, Phase

Regrade = Callable[[ResultRow], Outcome | None]
Regrader = Callable[[JobManifest], Regrade | None]

NO_REPLAY = "The recipe's grader is not one of Heldout's text comparisons, and the job recorded no replay."

WARM_START_CHECK = "The warm start was scored like the baseline"


class Skipped(Exception):
    """The check does not apply, or cannot be made here. The message says why."""


class Audit:
    """Sees each row once, through `watch`. Each check returns a sentence, or raises `Unavailable` or `Skipped`."""

    def __init__(self, record: Record, job: JobManifest, regrade: Regrade | None) -> None:
        self._record, self._job, self._regrade = record, job, regrade
        self.trains = job.mode == "train_and_compare"
        self.compares = self.trains or job.candidate is not None
        self._scored = [Phase.BASELINE, Phase.EVALUATION] if self.compares else [Phase.BASELINE]
        self._digests = {phase: ResultsDigest() for phase in Phase}
        # A hash of each held-out task's text and expected answer, and of each text alone.
        self._contents: dict[str, int] = {}
        self._texts: set[int] = set()
        self._altered: set[str] = set()
        self._ungraded: set[str] = set()
        self._misgraded: set[str] = set()
        self._judged = 0
        # The tasks of the held-out replies that ran out of tokens.
        self._cut_off: dict[Phase, list[str]] = {phase: [] for phase in self._scored}
        # Rows of a phase that was not planned would get a verdict with no check of their settings or adapter.
        self._has_unplanned_phase = False

    def watch(self, rows: Iterable[ResultRow]) -> Iterator[ResultRow]:
        for row in rows:
            self._has_unplanned_phase |= not self.trains and row.phase not in self._scored
            if row.outcome is not None:
                self._digests[row.phase].add(row)
            if row.outcome not in (None, Outcome.ERROR):
                self._examine(row)
            yield row

    def asks_a_held_out_task(self, row: ResultRow) -> bool:
        """By its text, in case the same task was given another id."""
        return row.grading is not None and _int_digest(row.grading.task) in self._texts

    def hashes(self) -> str:
        if digest_of(self._job.recipe) != self._job.recipe_digest:
            raise Unavailable("evidence_mismatch", "The recipe in the manifest does not have the digest it states.")
        if self._has_unplanned_phase:
            raise Unavailable("evidence_mismatch", "The job was to score the base model only, but has other phases.")
        for phase, found in self._digests.items():
            stated = self._job.phases.get(phase)
            if stated is None:
                if phase in self._scored or (found.attempts if phase == Phase.VALIDATION else self.trains):
                    raise Unavailable("missing_evidence", f"The manifest has no record of the {phase} phase.")
            elif (found.attempts, found.hexdigest()) != (stated.attempts, stated.results_digest):
                if found.attempts < stated.attempts:
                    saved = f"{found.attempts:,} of the {stated.attempts:,}"
                    raise Unavailable("missing_evidence", f"Only {saved} {phase} attempts are saved.")
                raise Unavailable("evidence_mismatch", f"The {phase} results differ from those that the job recorded.")
        total = sum(digest.attempts for digest in self._digests.values())
        return f"The recipe and {counted(total, 'result')} have the digests that the job recorded."

    def completeness(self, sides: dict[Phase, Side]) -> str:
        job = self._job
        named = job.members("environments") if job.is_part_of_sweep else job.members("environments", "guards")
        if unscored := {name for name in named if not job.environments.get(name)}:
            raise Unavailable("missing_evidence", f"The job planned no tasks of {some_of(unscored)}.")
        for phase in self._scored:
            planned, tasks = self._planned(phase), sides[phase].tasks
            if sum(planned.values()) < self._record.run.plan.get(phase, 0):
                raise Unavailable("missing_evidence", f"The job planned fewer {phase} tasks than the launch asked for.")
            if absent := [
                key for key, n in planned.items() if sum(bool(one.outcome) for one in tasks.get(key, [])) < n
            ]:
                raise Unavailable("missing_evidence", f"The {phase} has no result for {some_of(absent)}.")
            if extra := tasks.keys() - planned.keys():
                raise Unavailable("different_tasks", f"The {phase} has tasks that were not planned: {some_of(extra)}.")
        return f"All {counted(len(planned), 'task')} are in the {' and the '.join(self._scored)}."

    def _planned(self, phase: Phase) -> dict[str, int]:
        """The number of attempts at each task, by its key."""
        planned: dict[str, int] = {}
        for name, ids in self._job.environments.items() or [(None, self._job.held_out)]:
            own = self._conditions(phase, name)
            each = own.attempts_per_task * max(len(own.harnesses), 1) if own else 1
            planned |= {task_key(name, task_id): each for task_id in ids}
        return planned

    def _conditions(self, phase: Phase, environment: str | None = None) -> Conditions | None:
        conditions = getattr(self._job.phases.get(phase), "conditions", None)
        return conditions and conditions.environments.get(environment, conditions)

    def same_tasks(self) -> None:
        stated = [self._job.phases.get(phase) for phase in self._scored]
        if any(record and set(record.task_ids) != set(self._job.held_out) for record in stated):
            raise Unavailable("different_tasks", "The manifest declares different tasks for baseline and evaluation.")
        if self._altered:
            raise Unavailable("different_tasks", f"The text or expected answer changed for {some_of(self._altered)}.")

    def same_settings(self) -> None:
        before, after = map(self._conditions, self._scored)
        if before is None or after is None:
            raise Unavailable("missing_evidence", "The manifest does not record the settings of both phases.")
        if changed := [name.replace("_", " ") for name, value in before if value != getattr(after, name)]:
            raise Unavailable("different_settings", f"Baseline and evaluation differ in {', '.join(changed)}.")

    def grades(self) -> str:
        if self._ungraded:
            raise Unavailable("missing_evidence", f"No task or answer was saved for {some_of(self._ungraded)}.")
        if self._regrade is None:
            whole, sentence = _check_replay(self._job, self._digests, self._judged)
            if not whole:
                raise Skipped(sentence)
            return sentence
        if other_grades := self.other_grades():
            raise Skipped(other_grades)
        if self._misgraded:
            raise Unavailable(
                "evidence_mismatch", f"Grading again gives another result for {some_of(self._misgraded)}."
            )
        return f"{counted(self._judged, 'saved answer')} got the same outcome again."

    def other_grades(self) -> str | None:
        """Only today's rules are kept. That they disagree with other rules shows no fault in the evidence."""
        if self._job.grading_rules == GRADING_RULES or not self._misgraded:
            return None
        return (
            f"This run was graded by version {self._job.grading_rules} of the grading rules, and its figures rest on "
            f"that. Version {GRADING_RULES} grades a saved answer differently for "
            f"{counted(len(self._misgraded), 'task')}: {some_of(self._misgraded)}."
        )

    def adapter(self) -> str:
        if self._job.candidate:
            return _check_candidate(self._job, self._job.candidate)
        if not self.trains:
            raise Skipped("The run scored the base model only.")
        saved = self._job.adapter
        stored = next((output for output in self._record.outputs if saved and output.path == saved.path), None)
        if saved is None or stored is None:
            raise Unavailable("missing_evidence", "The adapter is not among the run's outputs.")
        before, after = (getattr(self._job.phases.get(phase), "adapter_sha256", None) for phase in self._scored)
        if not stored.sha256 == saved.sha256 == after:
            raise Unavailable("evidence_mismatch", f"The adapter that was evaluated is not the saved {saved.path}.")
        if before != (start := self._starting_adapter()):
            wrong = "with an adapter, not on the base model" if start is None else "without the recipe's adapter"
            raise Unavailable("evidence_mismatch", f"The baseline was scored {wrong}.")
        return f"Evaluation loaded {saved.path}, SHA-256 {saved.sha256[:16]}."

    def sampling(self) -> Sampling | None:
        conditions = self._conditions(Phase.BASELINE)
        temperature = conditions and conditions.decoding.get("temperature")
        if conditions and isinstance(temperature, float) and temperature and isfinite(temperature):
            return Sampling(attempts=conditions.attempts_per_task, temperature=temperature)
        return None

    def allow_for_limit(self, comparison: Comparison, pairing: Pairing) -> None:
        """A reply that is cut off fails, so a model can gain by brevity alone. Only a recipe can make that the aim."""
        for row in comparison.environments or []:
            self._allow_for_limit(row, row.name, pairing)
            if row.cut_off and row.cut_off.bars_a_gain and not row.guard and comparison.overall == "improved":
                comparison.cut_off, comparison.overall = row.cut_off, "inconclusive"
                comparison.verdict = "regressed" if comparison.verdict == "regressed" else "inconclusive"
        if not comparison.environments:
            self._allow_for_limit(comparison, None, pairing)

    def _allow_for_limit(self, result: Comparison | EnvironmentRow, name: str | None, pairing: Pairing) -> None:
        def is_own(key: str) -> bool:
            return name is None or split_key(key)[0] == name

        conditions = self._conditions(Phase.BASELINE, name)
        prompt = conditions.prompt if conditions else {}
        if prompt.get("brevity") is not False or not isinstance(limit := prompt.get("max_new_tokens"), int):
            return
        before, after = (list(filter(is_own, self._cut_off[phase])) for phase in self._scored)
        recipe = self._job.members("environments", "guards").get(name or "", self._job.recipe)
        tasks = pairing.baseline.tasks
        result.cut_off = CutOff(
            limit=limit,
            qualified=self._job.candidate is None and prompt == recipe.get("prompt"),
            attempts=sum(bool(one.outcome) for key, own in tasks.items() if is_own(key) for one in own),
            baseline=len(before),
            evaluation=len(after),
        )
        if result.verdict != "improved":
            return
        cut = set(before)
        # Their gain less that of the others.
        if fsum(pair.difference * (1 if pair.key in cut else -1) for pair in pairing.pairs if is_own(pair.key)) > 0:
            result.warning_codes.append("gain_from_cut_off")
        if result.cut_off.bars_a_gain:
            result.verdict = "inconclusive"

    def _starting_adapter(self) -> object:
        """The hash of the earlier run's adapter that the recipe starts from, if any. The recipe may be a stranger's."""
        found: object = self._job.recipe
        for key in ("model", "adapter", "sha256"):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def _examine(self, row: ResultRow) -> None:
        grading = row.grading
        if grading is None or grading.task is None or grading.expected is None:
            self._ungraded.add(row.task_id)
            return
        if row.phase in HELD_OUT_PHASES:
            content = _int_digest([grading.task, grading.expected])
            self._texts.add(_int_digest(grading.task))
            if self._contents.setdefault(key_of(row), content) != content:
                self._altered.add(row.task_id)
        if grading.truncated and row.phase in self._cut_off:
            self._cut_off[row.phase].append(key_of(row))
        # Validation is graded again where that takes only the saved answers. It is not replayed.
        self._judged += row.phase != Phase.VALIDATION or self._regrade is not None
        if self._regrade and self._regrade(row) != row.outcome:
            self._misgraded.add(row.task_id)


def _int_digest(value: object) -> int:
    """A digest, in half the memory of its text."""
    return int(digest_of(value), 16)


def _check_candidate(job: JobManifest, candidate: CandidateRecord) -> str:
    """For a checkpoint that Heldout scored, but did not train."""
    digest = digest_of(candidate.files)
    before, after = (
        getattr(job.phases.get(phase), "adapter_sha256", None) for phase in (Phase.BASELINE, Phase.EVALUATION)
    )
    if candidate.kind == "endpoint":
        serving = getattr(job.phases.get(Phase.EVALUATION), "serving", None)
        if serving is None or serving.model != candidate.id:
            raise Unavailable("evidence_mismatch", "The endpoint that was evaluated is not the candidate.")
        raise Skipped(
            f"{candidate.id} is an endpoint, so its weights cannot be seen. It was asked for {serving.served}."
        )
    if not candidate.files or after != digest:
        raise Unavailable("evidence_mismatch", "The weights that were evaluated are not the candidate's.")
    if before is not None:
        raise Unavailable("evidence_mismatch", "The baseline was scored with an adapter, not on the base model.")
    files = counted(len(candidate.files), "file")
    return f"Evaluation loaded the {candidate.kind} {candidate.id}: {files} with the digest {digest[:16]}."


def _check_replay(job: JobManifest, digests: Mapping[Phase, ResultsDigest], judged: int) -> tuple[bool, str]:
    """Where grading means running an environment, the job replays its episodes, and the rows must match that replay.

    Returns whether all `judged` attempts were replayed, and a sentence. Raises `Unavailable` if the replay disagreed.
    """
    replays = {phase: record.replay for phase, record in job.phases.items() if record.replay}
    for phase, replay in replays.items():
        if replay.differing or replay.results_digest != digests[phase].hexdigest():
            tasks = f" for {some_of(replay.differing)}" if replay.differing else ""
            raise Unavailable("evidence_mismatch", f"Replay gave other {phase} results than the saved ones{tasks}.")
    replayed = sum(replay.replayed for replay in replays.values())
    agreed = "replayed on the worker, in a new process, and got the same outcome and reward"
    if replayed and replayed == judged:
        return True, f"{counted(replayed, 'episode')} {'was' if replayed == 1 else 'were'} {agreed}."
    reason = next((replay.reason for replay in replays.values() if replay.reason), NO_REPLAY)
    if not replayed:
        return False, f"No episode was graded again. {reason}"
    return False, f"Only {replayed:,} of {counted(judged, 'episode')} were {agreed}. {reason}"


def check_warm_start(record: Record, job: JobManifest, baseline: Side, regrade: Regrade | None) -> str:
    warm = job.warm_start
    if warm is None:
        raise Unavailable("missing_evidence", "The recipe has a warm start, but the manifest has no score after it.")
    if not any(stage.kind == "supervised" and stage.run_id == warm.run_id and stage.task_ids for stage in job.stages):
        raise Unavailable("missing_evidence", "The manifest does not list the tasks that the warm start trained on.")
    _check_adapter(record, warm)
    if warm.conditions != getattr(job.phases.get(Phase.BASELINE), "conditions", None):
        raise Unavailable("different_settings", "The warm start was scored under other settings than the baseline.")
    if differing := _attempts(Side(warm.results)) ^ _attempts(baseline):
        tasks = some_of({task_id for task_id, *_ in differing})
        raise Unavailable("different_tasks", f"The warm start and the baseline differ in their attempts at {tasks}.")
    if misgraded := _misgraded(warm, baseline, regrade):
        raise Unavailable("evidence_mismatch", f"Grading the warm start again gives another result for {misgraded}.")
    return f"{counted(len(warm.results), 'attempt')} with {warm.adapter.path}, SHA-256 {warm.adapter.sha256[:16]}."


def warm_start_score(examples: int, baseline: Side, warm: Side, evaluation: Side, alpha: float) -> WarmStartScore:
    """Splits a run's gain in two, so that GRPO gets no credit for what the warm start taught."""
    return WarmStartScore(
        examples=examples, supervised=gain_of(pair(baseline, warm), alpha), grpo=gain_of(pair(warm, evaluation), alpha)
    )


def _check_adapter(record: Record, warm: WarmStartRecord) -> None:
    stored = next((output for output in record.outputs if output.path == warm.adapter.path), None)
    if stored is None:
        raise Unavailable("missing_evidence", "The warm start's adapter is not among the run's outputs.")
    if stored.sha256 != warm.adapter.sha256:
        raise Unavailable("evidence_mismatch", f"The warm start that was scored is not the saved {stored.path}.")


def _attempts(side: Side) -> set[tuple[str, int, str | None, int]]:
    """With each task's count, so that a repeated attempt shows."""
    return {
        (task_id, len(attempts), each.harness, each.number)
        for task_id, attempts in side.tasks.items()
        for each in attempts
    }


def _misgraded(warm: WarmStartRecord, baseline: Side, regrade: Regrade | None) -> str:
    wrong = set()
    for row in warm.results:
        if row.outcome in (None, Outcome.ERROR):
            continue
        expected = {each.expected for each in baseline.tasks[key_of(row)]} - {None}
        if row.grading is None or expected - {row.grading.expected} or (regrade and regrade(row) != row.outcome):
            wrong.add(row.task_id)
    return some_of(wrong)
