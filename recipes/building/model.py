"""Turns a team's choice of model into one that cannot change under its recipe."""

from dataclasses import dataclass

from django.db.models import QuerySet

from recipes.building.choices import ModelChoice
from recipes.definition import Model, StartingAdapter
from recipes.hub import pinned_model
from recipes.queries.trained import trained_by
from runs.models import Run, Worker
from runs.protocol.manifest import MANIFEST_PATH
from runs.protocol.spec import Input
from runs.protocol.vocabulary import Status
from teams.models import Team
from teams.refusals import Conflict, Refused

ADAPTER_INPUT = "adapter"


@dataclass(frozen=True)
class ChosenModel:
    model: Model
    # The files and the rank of the adapter that it starts from.
    adapter: Input | None = None
    least_rank: int = 1


def offered_folders() -> list[str]:
    return sorted({folder for folders in Worker.objects.values_list("folders", flat=True) for folder in folders})


def trained_runs(team: Team) -> QuerySet[Run]:
    """Those whose adapter a recipe can start from, newest first."""
    sound = team.runs.filter(status=Status.SUCCEEDED, evidence__comparison__trust="verified")
    return sound.filter(managed__mode="train_and_compare", managed__is_qualification=False).order_by("-created_at")


def chosen_model(team: Team, choice: ModelChoice) -> ChosenModel:
    if choice.id:
        return ChosenModel(pinned_model(team, choice.id, choice.revision))
    if choice.folder:
        if choice.folder not in (offered := offered_folders()):
            known = f"They offer: {', '.join(offered)}." if offered else "The operator sets HELDOUT_INPUT_FOLDERS."
            raise Refused(f"No worker offers a folder named {choice.folder!r}. {known}", "model.folder")
        return ChosenModel(Model(id=choice.folder, folder=choice.folder))
    if not team.runs.filter(pk=str(choice.run)).exists():
        raise Refused(f"The team has no run {choice.run}.", "model.run")
    run = trained_runs(team).filter(pk=str(choice.run)).first()
    trained = trained_by(run) if run else None
    if run is None or trained is None:
        raise Conflict("Only a recipe's run that trained to its end, and was verified, can be continued.", "model.run")
    outputs = run.outputs.filter(path__startswith=f"{trained.folder}/") | run.outputs.filter(path=MANIFEST_PATH)
    files = [output.as_stored_file() for output in outputs.order_by("path")]
    return ChosenModel(
        trained.recipe.model.model_copy(update={"adapter": StartingAdapter(run=str(run.id), sha256=trained.sha256)}),
        Input(name=ADAPTER_INPUT, files=files, origin=f"run {run.id}"),
        trained.recipe.trainer.lora_rank,
    )
