"""The checkpoints among a run's outputs."""

from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename, dirname, normpath

from django.core.files.storage import default_storage
from pydantic import BaseModel, ValidationError

from heldout.patterns import UNFINISHED_FOLDER
from recipes.candidate import ADAPTER_CONFIG, Kind, NotACheckpoint, is_loaded, kind_of
from runs.models import Output, Run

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
