from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename, dirname, normpath
from typing import Any, Literal
from uuid import UUID

from django.core.files.storage import default_storage
from django.db.models import QuerySet
from pydantic import BaseModel, ValidationError

from heldout.files import UNFINISHED_FOLDER
from recipes.compile import ADAPTER_CONFIG, JobRequest, Kind, NotACheckpoint, is_loaded, kind_of
from recipes.definition import Example, Recipe, to_imitate
from runs.evidence.comparison import Comparison
from runs.models import Attempt, Output, Run
from runs.protocol.manifest import JobManifest
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase, RunKind
from runs.queries.access import ancestors, runs_of
from runs.queries.comparison import comparison_of
from runs.queries.results import TRACE_BATCH, in_order
from teams.models import Membership
from teams.refusals import Conflict, Refused

# MERGED trained.py: The adapter that a recipe's run trained, with what is needed to use it.
# In the configuration of a run that merges another's adapter.
MERGES = "merges"
LONGEST_QUESTION = 2000


@dataclass(frozen=True)
class Trained:
    run: Run
    # With the settings that the launch overrode.
    recipe: Recipe
    manifest: JobManifest
    # The adapter's folder among the outputs, and the hash of its weights.
    folder: str
    sha256: str
    comparison: Comparison
    # A task that it was trained on. A held-out one would spread with every copy of the card.
    question: str | None


def trained_by(run: Run) -> Trained | None:
    """The manifest may be a stranger's, so all of it is validated."""
    stored: dict[str, Any] | None = run.evidence.manifest if hasattr(run, "evidence") else None
    if not (stored and stored.get("adapter")):
        return None
    try:
        manifest = JobManifest.model_validate(stored)
        recipe = JobRequest.model_validate({name: stored[name] for name in ("recipe", "mode", "settings")}).tuned_recipe
    except ValidationError:
        return None
    adapter = manifest.adapter
    if adapter is None or not run.outputs.filter(path=adapter.path, sha256=adapter.sha256).exists():
        return None
    comparison = Comparison.model_validate(comparison_of(run))
    return Trained(run, recipe, manifest, dirname(adapter.path), adapter.sha256, comparison, _question(run))


def get_trained(run: Run) -> Trained:
    if trained := trained_by(run):
        return trained
    raise Conflict(f"{run.name} has no adapter from a recipe's finished training. `heldout pull` fetches its outputs.")


def merges_of(run: Run) -> QuerySet[Run]:
    return run.team.runs.filter(kind=RunKind.CUSTOM, config__contains={MERGES: str(run.id)}).order_by("-created_at")


def _question(run: Run) -> str | None:
    attempts = run.attempts.filter(phase=Phase.TRAINING, has_trace=True).order_by("seq")
    asked = attempts.values_list("trace__content__input", flat=True).first()
    return asked if isinstance(asked, str) and len(asked) <= LONGEST_QUESTION else None


# MERGED checkpoints.py: The checkpoints among a run's outputs.
LARGEST_CONFIG = 1024 * 1024


class _AdapterConfig(BaseModel):
    base_model_name_or_path: str
    revision: str | None = None


@dataclass(frozen=True)
class StoredCheckpoint:
    # Its folder among the outputs. Empty for the top.
    path: str
    kind: Kind
    size: int


def has_weights(run: Run) -> bool:
    return run.ingested_at is not None and run.outputs.filter(path__endswith=".safetensors").exists()


def checkpoints_of(run: Run) -> list[StoredCheckpoint]:
    """The shallowest first, since a trainer saves its last weights above its earlier ones."""
    found = []
    for path, outputs in _by_folder(run).items():
        with suppress(NotACheckpoint):
            size = sum(output.size for name, output in outputs.items() if is_loaded(name))
            found.append(StoredCheckpoint(path, kind_of(outputs), size))
    return sorted(found, key=lambda each: (each.path.count("/"), len(each.path), each.path))


def stated_base(run: Run, folder: str) -> str | None:
    """What an adapter says it was trained on, to fill a form with: a model on the hub, or another of the outputs."""
    config = outputs_in(run, folder).get(ADAPTER_CONFIG)
    if config is None or config.size > LARGEST_CONFIG:
        return None
    try:
        with default_storage.open(config.key) as stored:
            stated = _AdapterConfig.model_validate_json(stored.read())
    except (FileNotFoundError, ValidationError):
        return None
    if outputs_in(run, stated.base_model_name_or_path):
        return f"run:{run.id}/{stated.base_model_name_or_path}"
    return "@".join(filter(None, (stated.base_model_name_or_path, stated.revision)))


def outputs_in(run: Run, folder: str) -> dict[str, Output]:
    """By name, and not those of folders within it."""
    tidy = normpath(folder).strip("/")
    return _by_folder(run).get("" if tidy == "." else tidy, {})


def _by_folder(run: Run) -> dict[str, dict[str, Output]]:
    folders: dict[str, dict[str, Output]] = {}
    for output in run.outputs.exclude(path__startswith=UNFINISHED_FOLDER):
        folders.setdefault(dirname(output.path), {})[basename(output.path)] = output
    return folders


# MERGED ended.py:
def ended_run(member: Membership, run_id: UUID | str | None, field: str, wanted: str = "outputs") -> Run:
    """The run that a body's `field` names, once what is `wanted` of it can no longer change."""
    try:
        run = runs_of(member).filter(pk=UUID(str(run_id))).first()
    except ValueError:
        run = None
    if run is None:
        raise Refused(f"The team has no run {run_id}.", field)
    if run.ingested_at is None:
        raise Conflict(f"{run.name} has not ended, so its {wanted} may still change.", field)
    return run


# MERGED datasets.py: A run's passed training attempts, as conversations to imitate.
_COLUMNS = ("seq", "task_id", "harness", "grading", "usage", "trace__content")


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(BaseModel):
    function: _Function


class _Part(BaseModel):
    text: str


class _Message(BaseModel):
    """A custom run may put any JSON in a trace, and only this much can be trained on."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None


def passed_attempts(run: Run) -> QuerySet[Attempt]:
    return run.attempts.filter(phase=Phase.TRAINING, outcome=Outcome.PASSED, has_trace=True, trace__isnull=False)


def why_no_dataset(run: Run) -> str | None:
    line = [*ancestors(run), run]
    # The rest would be a smaller dataset, and could not be checked against the text of every held-out task.
    if pruned := [each for each in line if "traces" in each.pruned]:
        return f"The traces of {pruned[0].name} were pruned by retention, so the text of its attempts is gone."
    if any(passed_attempts(each).exists() for each in line):
        return None
    if Attempt.objects.filter(run__in=line, phase=Phase.TRAINING, outcome=Outcome.PASSED).exists():
        return f"{run.name} kept no traces, so the text of its passed attempts is gone."
    return f"{run.name} has no training attempt that passed."


def examples_of(run: Run) -> Iterator[Example]:
    """Each distinct conversation once, those of the runs that it resumes first. No task that was scored is in it."""
    if reason := why_no_dataset(run):
        raise Conflict(reason)
    return _distinct([*ancestors(run), run])


def _distinct(line: list[Run]) -> Iterator[Example]:
    scored = Attempt.objects.filter(run__in=line).exclude(phase=Phase.TRAINING)
    ids = set(scored.values_list("task_id", flat=True))
    # Of a custom run, which may give one task two ids, the text is in either place.
    texts = {
        digest_of(text)
        for task, asked in scored.values_list("grading__task", "trace__content__input").iterator()
        if (text := task or asked)
    }
    seen: set[str] = set()
    for run in line:
        for row in in_order(passed_attempts(run), *_COLUMNS, batch=TRACE_BATCH):
            example = _example(row)
            text = (row["grading"] or {}).get("task") or row["trace__content"].get("input")
            if example is None or example.task_id in ids or digest_of(text) in texts:
                continue
            if (digest := digest_of([example.messages, example.tools])) not in seen:
                seen.add(digest)
                yield example


def _example(row: dict[str, Any]) -> Example | None:
    trace = row["trace__content"]
    messages = trace.get("messages") or [*_said("user", trace.get("input")), *_said("assistant", trace.get("output"))]
    try:
        # A subagent has a conversation of its own.
        messages = [message for message in messages if "subagent" not in message]
        roles = [_Message.model_validate(message).role for message in messages]
        if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
            return None
        return Example(
            task_id=row["task_id"],
            task=(row["grading"] or {}).get("task"),
            harness=row["harness"],
            messages=to_imitate(messages, (row["usage"] or {}).get("turns")),
            tools=trace.get("tools") or None,
        )
    except (ValidationError, TypeError):
        return None


def _said(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [{"role": role, "content": value}]
