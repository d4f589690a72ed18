"""Plans a run that continues another from its outputs."""

import re

from django.core.files.storage import default_storage

from heldout.files import UNFINISHED_FOLDER, matches
from recipes.models import ManagedRun
from recipes.plans.custom import LABEL_FIELDS, needs_workers_keys, pin_to_training_worker
from recipes.plans.managed import pinned_spec, wait_for_qualification
from recipes.plans.plan import Plan
from recipes.queries.availability import availability_on
from recipes.queries.recipes import recipe_of
from recipes.requests import Limits
from recipes.runtime import TRAINING_LABEL
from runs.models import Run
from runs.protocol.spec import RunSpec, StoredFile
from runs.protocol.vocabulary import UNFINISHED, RunKind, Runtime, Status
from runs.queries.outputs import declared_outputs, unstored_of
from runs.queries.spending import may_use_process
from teams.models import Membership
from teams.refusals import Conflict, Forbidden

INHERITED = ("kind", "request", "spec", "plan", "estimate", "name", "tags", *LABEL_FIELDS)
KEPT_BY_MANAGED = ("recipe_id", "recipe_digest", "mode", "group", "arm", "seed", "sweep")
# Paths that suggest saved work, by a word in them or by the format of the file.
_SAVED_WORK = re.compile(
    r"checkpoint|ckpt|snapshot|save|state|model|weights|adapter|optimi[sz]er"
    r"|\.(pt|pth|safetensors|bin|distcp|pkl|pickle|joblib|np[yz]|h5|keras|msgpack|gguf)$",
    re.IGNORECASE,
)
_LOG = re.compile(r"^_log/|\.(log|out|err)$|tfevents")


def why_not_resumable(run: Run) -> str | None:
    if run.kind not in (RunKind.MANAGED, RunKind.CUSTOM):
        return "Only a run that a worker executed can be resumed."
    if run.installs_package:
        return "An install is not resumed. Install the package again."
    if run.checks_tasks:
        return "A check of tasks is not resumed. Import them again."
    if run.specification.chat_with:
        return "A chat is not resumed. Start another, and its conversations go on."
    if not run.is_finished:
        return "This run has not ended."
    if not (run.released_at and run.ingested_at):
        return "This run's last process may still exist. Wait for its worker to report, or have an owner release it."
    if run.resumed_by.filter(status__in=UNFINISHED).exists():
        return "A run that resumes this one is already under way."
    return _why_not_managed(run.managed) if run.kind == RunKind.MANAGED else None


def _why_not_managed(managed: ManagedRun) -> str | None:
    if managed.is_qualification:
        return "A qualification is not resumed. Qualify the recipe again."
    if "candidate" in managed.run.request:
        return "An evaluation saves no checkpoint. Clone it to score the candidate again."
    if managed.run.status == Status.SUCCEEDED:
        return "This run finished all its steps, so there is nothing to resume."
    if reason := _why_not_in_sweep(managed):
        return reason
    recipe = recipe_of(managed.run.team, managed.recipe_id)
    if recipe is None or recipe.digest != managed.recipe_digest:
        return "The recipe has changed since this run, or is gone, so its checkpoints do not apply. Launch it afresh."
    return None


def _why_not_in_sweep(managed: ManagedRun) -> str | None:
    role = managed.job.settings.sweep
    if managed.sweep is None:
        return "A run of its sweep has been deleted. Clone it to launch the sweep again." if role else None
    if role == "baseline" or managed.run.held_for:
        return "This part of the sweep has nothing to continue from. Clone it to launch the sweep again."
    if role == "arm" and managed.sweep.decided_at:
        return "The sweep has been decided without this arm. Launch the recipe with its values instead."
    return None


def plan_resume(member: Membership, parent: Run, limits: Limits) -> Plan:
    """A limit that is left out is the parent's. A time limit of None is none."""
    if reason := why_not_resumable(parent):
        raise Conflict(reason)
    _require_files(parent.specification)
    handed_on = handed_on_by(parent)
    _require_stored(parent, handed_on)
    run = Run(parent=parent, **{name: getattr(parent, name) for name in INHERITED})
    run.spending_limit = limits.spending_limit or parent.spending_limit
    run.time_limit = limits.time_limit if "time_limit" in limits.model_fields_set else parent.time_limit
    plan = Plan(runs=[run])
    if parent.kind == RunKind.MANAGED:
        _stay_managed(plan, parent.managed)
    elif run.specification.runtime == Runtime.PROCESS and not may_use_process(member, run.specification.cluster):
        _move_to_sandbox(run)
    run.spec = run.specification.model_copy(update={"resume": handed_on}).model_dump(mode="json")
    is_merge = parent.kind == RunKind.CUSTOM and TRAINING_LABEL in run.specification.requires
    return pin_to_training_worker(plan) if is_merge else plan


def _require_files(spec: RunSpec) -> None:
    """An input's files are deleted together, so its first stands for them all."""
    firsts = [*(item.files[0] for item in spec.inputs if item.files), spec.code and spec.code.archive]
    if gone := next((file for file in firsts if file and not default_storage.exists(file.key)), None):
        raise Conflict(f"This run was given {gone.path}, which has been deleted. Clone it, and choose other files.")


def _require_stored(parent: Run, handed_on: list[StoredFile]) -> None:
    """A run must not start from nothing, or from half a checkpoint, while its parent's work waits on a worker."""
    unstored, patterns = unstored_of(parent), declared_outputs(parent)
    paths = (file["path"] for file in unstored.files if not _LOG.search(file["path"]))
    saved = next((path for path in paths if _SAVED_WORK.search(path) or any(matches(p, path) for p in patterns)), None)
    if saved is None or unstored.expired:
        return
    if unstored.storing and (unstored.worker_online or not handed_on):
        raise Conflict(f"This run's worker has yet to store files such as {saved}. Resume it when that is done.")
    if not handed_on:
        raise Conflict(
            f"This run's saved files, such as {saved}, are still on its worker, so a new run would start from nothing. "
            f"Store them on the Outputs tab or with `heldout store {str(parent.id)[:8]}`, and then resume. "
            "To start afresh, clone the run."
        )


def handed_on_by(parent: Run) -> list[StoredFile]:
    """The parent's outputs over what it was handed itself, in case it ended before it had saved anything."""
    whole = parent.outputs.exclude(path__startswith=UNFINISHED_FOLDER)
    files = [*(parent.specification.resume or []), *(output.as_stored_file() for output in whole)]
    return list({file.path: file for file in files}.values())


def _move_to_sandbox(run: Run) -> None:
    if needs_workers_keys(run.specification.code):
        raise Forbidden("This run's code needs the worker's paths or keys. Ask an owner to resume it.")
    run.spec = run.spec | {"runtime": Runtime.BUBBLEWRAP}
    run.request = run.request | {"runtime": Runtime.BUBBLEWRAP}


def _stay_managed(plan: Plan, parent: ManagedRun) -> None:
    run, job = plan.runs[0], parent.job
    availability = availability_on(job.recipe, parent.run.specification.cluster, parent.run.specification.nodes)
    if not availability.launchable:
        raise Conflict(f"{job.recipe.id} is not available. {availability.reason}", "recipe")
    run.spec = pinned_spec(job, availability, parent.run.specification.inputs)
    same = {name: getattr(parent, name) for name in KEPT_BY_MANAGED}
    plan.managed.append(ManagedRun(run=run, runtime_digest=availability.runtime_digest or "", **same))
    if not availability.available:
        wait_for_qualification(plan, job.recipe, availability)
