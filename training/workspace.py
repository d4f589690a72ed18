"""A job's files and failures. Outputs are stored as they appear, so each must appear whole."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from runs.protocol.endpoints import Chat, chat
from runs.protocol.manifest import TaughtStage, TeacherRecord

# No recipe's outputs match it. It is in the working folder, so that moving out of it is a rename.
SCRATCH = "scratch"


@dataclass(frozen=True)
class FoundTeacher:
    record: TeacherRecord
    # None for an endpoint.
    folder: Path | None


@dataclass(frozen=True)
class Workspace:
    run_id: str
    outputs: Path
    # The outputs of the run that this one resumes.
    earlier: Path | None = None
    # The folder of the checkpoint that is to be scored against the model.
    candidate: Path | None = None
    # Reaches the graders' judges.
    judges: Chat = chat
    teachers: dict[TaughtStage, FoundTeacher] = field(default_factory=dict)


class Stopped(Exception):
    """SIGTERM arrived during training, and the work so far has been saved."""


class JobFailure(Exception):
    """The run cannot go on. The message is a sentence for its owner, and becomes the run's reason."""


class SamplerFailure(JobFailure):
    """Another process that sampling needs is gone or has refused. The trainer's own state is intact."""

    def __init__(self, sentence: str, output: str = "") -> None:
        super().__init__(sentence)
        # The end of that process's output, for the log.
        self.output = output


def input_folder(name: str) -> Path:
    return Path(os.environ["HELDOUT_INPUTS"], name)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def write_output(outputs: Path, path: str, content: BaseModel) -> None:
    draft = outputs / SCRATCH / Path(path).name
    draft.parent.mkdir(exist_ok=True)
    draft.write_text(content.model_dump_json(indent=1), encoding="utf-8")
    publish(draft, outputs / path)
