"""Exports merged weights. That takes memory and time, so it is a run of its own, under limits like any other."""

import io
from importlib import resources
from typing import Any

from environments.hub import TOKEN_SECRET
from recipes.actions.launch import once
from recipes.plans import Plan
from recipes.plans.custom import plan_command
from recipes.queries.trained import MERGES, Trained, get_trained
from recipes.requests import CommandLaunch, Limits
from recipes.runtime import TRAINING_LABEL
from recipes.usage.card import CARD_NAME, model_card
from runs.actions.uploads import store_upload
from runs.models import Run, Upload
from runs.queries.workers import lacks, online_workers
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict
from teams.validation import validated

MERGED_OUTPUTS = "merged/**"


def merge(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """The body may set limits."""
    require_role(member, Role.MEMBER)
    limits, trained = validated(Limits, body).model_dump(mode="json", exclude_none=True), get_trained(run)
    if trained.comparison.reason in ("missing_evidence", "evidence_mismatch"):
        raise Conflict(f"The adapter's evidence has not passed the check. {trained.comparison.detail}")
    card = store_upload(member, CARD_NAME, io.BytesIO(model_card(trained, merged=True).encode()))
    launch = validated(CommandLaunch, _body(trained, card) | limits)
    return once(member, idempotency_key, {MERGES: str(run.id)} | limits, lambda: _plan(member, launch))


def _body(trained: Trained, card: Upload) -> dict[str, Any]:
    run, model = trained.run, trained.recipe.model
    inputs = [
        {"name": "adapter", "run": str(run.id), "path": f"{trained.folder}/*"},
        {"name": "card", "upload": str(card.id)},
        *([{"name": "model", "folder": model.folder}] if model.folder else []),
    ]
    config = {MERGES: str(run.id), "base": model.id, "revision": model.revision, "adapter": trained.folder}
    # A folder can change, and the adapter fits only the weights that it was trained on.
    described = trained.manifest.provenance.get("model")
    if model.folder and isinstance(described, dict) and "digest" in described:
        config["digest"] = str(described["digest"])
    return {
        "name": f"Merged weights of {run.name}"[:200],
        "model_label": model.id[:200],
        "command": ["python", "-c", resources.files("recipes").joinpath("training/merge.py").read_text("utf-8")],
        "config": config,
        "env": {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        "secrets": [TOKEN_SECRET] if model.gated else [],
        "inputs": inputs,
        "outputs": [MERGED_OUTPUTS],
        "grace_seconds": 0,
    }


def _plan(member: Membership, launch: CommandLaunch) -> Plan:
    plan = plan_command(member, launch)
    [run] = plan.runs
    able = (each for each in online_workers() if TRAINING_LABEL in each.labels and not lacks(run.specification, each))
    if worker := min(able, key=lambda each: (each.draining, each.price_per_hour), default=None):
        run.spec["requires"] = {TRAINING_LABEL: worker.labels[TRAINING_LABEL]}
    else:
        needs = f"the training libraries and the {run.specification.runtime} runtime"
        plan.problems.append(Conflict(f"Merging needs an online worker that has {needs}, and can read the base model."))
    return plan
