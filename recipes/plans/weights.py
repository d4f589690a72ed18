"""Turns the place where a checkpoint is into a model that a job can check by its hashes."""

from posixpath import basename

from recipes.candidate import NotACheckpoint, is_loaded, kind_of
from recipes.definition import Model
from recipes.hub import pinned_model
from recipes.queries.checkpoints import checkpoints_of, outputs_in
from recipes.queries.ended import ended_run
from recipes.requests import WeightsSource
from runs.evidence.wording import some_of
from runs.models import Run
from runs.protocol.spec import Input, StoredFile
from teams.models import Membership
from teams.refusals import Refused


def pinned_weights(member: Membership, source: WeightsSource, name: str, field: str) -> tuple[Model, list[Input]]:
    """Files that are not on the hub appear at `$HELDOUT_INPUTS/<name>`."""
    if source.id:
        return pinned_model(member.team, source.id, source.revision, f"{field}.id", whole=field == "base"), []
    if source.folder:
        item = Input(name=name, folder=source.folder, origin=f"folder {source.folder}")
        return Model(id=source.folder, folder=source.folder), [item]
    label, files = _of_run(member, source, field) if source.run else _uploaded(member, source, field)
    try:
        kind = kind_of(files)
    except NotACheckpoint as error:
        raise Refused(f"The {field}, {label}, {error}.", field) from None
    if field == "base" and kind == "adapter":
        raise Refused(f"The base, {label}, is an adapter. Give the model that it was trained on.", field)
    loaded = [file.model_copy(update={"path": path}) for path, file in sorted(files.items()) if is_loaded(path)]
    model = Model(id=label[:200], files={file.path: file.sha256 for file in loaded})
    return model, [Input(name=name, files=loaded, origin=label)]


def _uploaded(member: Membership, source: WeightsSource, field: str) -> tuple[str, dict[str, StoredFile]]:
    uploads = list(member.team.uploads.filter(pk__in=source.uploads))
    if unknown := set(source.uploads) - {upload.pk for upload in uploads}:
        raise Refused(f"The team has no upload {min(unknown)}.", f"{field}.uploads")
    files = {basename(upload.path): upload.as_stored_file() for upload in uploads}
    if len(files) < len(uploads):
        raise Refused("Two of the files have the same name.", f"{field}.uploads")
    return f"upload {source.path}" if source.path else "an upload", files


def _of_run(member: Membership, source: WeightsSource, field: str) -> tuple[str, dict[str, StoredFile]]:
    run = ended_run(member, source.run, f"{field}.run")
    folder = _only_checkpoint(run, field) if source.path is None else source.path
    outputs = outputs_in(run, folder)
    if not outputs:
        raise Refused(f"{run.name} has no outputs in {folder!r}. {_choices(run)}", f"{field}.path")
    label = f"run:{str(run.id)[:8]}/{folder}".rstrip("/.")
    return label, {name: output.as_stored_file() for name, output in outputs.items()}


def _only_checkpoint(run: Run, field: str) -> str:
    found = checkpoints_of(run)
    top = [each.path for each in found if each.path.count("/") == found[0].path.count("/")]
    if len(top) != 1:
        raise Refused(f"Say which of the outputs of {run.name} to use. {_choices(run)}", f"{field}.path")
    return top[0]


def _choices(run: Run) -> str:
    paths = [each.path or "." for each in checkpoints_of(run)]
    return f"Its checkpoints are {some_of(paths)}." if paths else "It has no checkpoint in safetensors."
