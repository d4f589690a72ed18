"""Finds or fetches a recipe's model. It imports no training library, so that a failure is reported at once."""

import json
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from recipes.compile import ADAPTER_CONFIG, CANDIDATE_INPUT, LOADED_SUFFIXES, MODEL_CONFIG
from recipes.definition import Model, Teaching
from recipes.memory import NO_FP8, is_fp8
from runs.protocol.manifest import TeacherRecord
from runs.protocol.text import digest_of
from training.workspace import FoundTeacher, JobFailure, input_folder, sha256_of

# Repositories also hold ONNX copies, which are larger than the model.
MODEL_FILES = [f"*{suffix}" for suffix in LOADED_SUFFIXES]


def take_token() -> str | None:
    """The team's secret, which no process that the job starts afterwards inherits."""
    return os.environ.pop("HF_TOKEN", "").strip() or None


def download_model(model: Model, token: str | None = None, input_name: str = "model") -> Path:
    """The model's folder: in the worker's cache, or among the job's inputs."""
    folder = _download(model, model.revision, token) if model.revision else input_folder(input_name)
    # Given that file, transformers would fetch whichever base model it names.
    if (folder / ADAPTER_CONFIG).exists():
        raise JobFailure(f"{model.id} holds an adapter, and not a whole model.")
    if not ((folder / MODEL_CONFIG).is_file() and any(folder.glob("*.safetensors"))):
        raise JobFailure(f"{model.id} must hold config.json and safetensors weights. Other formats can hold code.")
    # Loading gives the better message about a damaged file.
    with suppress(ValueError, AttributeError):
        if is_fp8(json.loads((folder / MODEL_CONFIG).read_bytes())):
            raise JobFailure(f"{model.id} {NO_FP8}")
    return folder


def _download(model: Model, revision: str, token: str | None) -> Path:
    problem = f"The model {model.id} could not be downloaded at revision {revision[:12]}"
    advice = "Check that this worker can reach the model hub and has free disk space."
    try:
        # Given None, the client would look for a saved login.
        folder = Path(snapshot_download(model.id, revision=revision, allow_patterns=MODEL_FILES, token=token or False))
    except (errors.GatedRepoError, errors.RepositoryNotFoundError) as error:
        advice = "Save a token that can read it as the team's secret HF_TOKEN."
        raise JobFailure(f"{problem}: it is gated, private or gone. {advice}") from error
    except Exception as error:  # The hub's client passes on the errors of its HTTP library and of the disk.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise JobFailure(f"{problem} ({type(error).__name__}: {cause}). {advice}") from error
    # Without a connection the client returns whatever an interrupted download left.
    if not any(folder.glob("*.safetensors")):
        raise JobFailure(f"{problem}: its weights are missing. {advice}")
    return folder


def download_candidate(candidate: Model, token: str | None) -> Path:
    return _download(candidate, candidate.revision, token) if candidate.revision else input_folder(CANDIDATE_INPUT)


def find_teacher(stage: str, table: Teaching, token: str | None) -> FoundTeacher:
    record, folder = TeacherRecord(model=str(table.teacher), served=table.served), None
    if model := table.local_teacher:
        folder = download_model(model, token, f"{stage}_teacher")
        record.digest = model_digest(model, folder, None)
    return FoundTeacher(record, folder)


def model_digest(model: Model, folder: Path, qualified: str | None) -> str | None:
    """Identifies a model that has no revision. A folder can change, so its digest must equal `qualified`."""
    if model.revision:
        return None
    hashes = {path.name: sha256_of(path) for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    if changed := sorted(name for name, digest in hashes.items() if model.files and model.files.get(name) != digest):
        raise JobFailure(f"The model's file {changed[0]} is not the one that was stored.")
    if qualified not in (None, digest_of(hashes)):
        raise JobFailure(f"The files of {model.id} have changed since the recipe qualified. Qualify it again.")
    return digest_of(hashes)
