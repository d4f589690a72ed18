"""A checked set of tasks as one zip: an index, and a file for each task. The same tasks give the same bytes."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from environments.episodes import Split, Task
from environments.harbor.task import HarborTask

TASKS_PATH = "tasks.zip"
_INDEX = "index.json"


class Entry(BaseModel):
    digest: str
    instruction: str
    split: Split | None = None

    @property
    def task(self) -> Task:
        state = f"files {self.digest[:16]}"
        return Task(self.instruction, "", data={"digest": self.digest}, state=state, split=self.split)


_ENTRIES = TypeAdapter(list[Entry])


def write_set(path: Path, entries: list[Entry], tasks: Iterable[HarborTask], sandbox: str) -> None:
    """`sandbox` describes where they were checked, so that a check in another gives another set."""
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.comment = sandbox.encode()
        zipped.writestr(zipfile.ZipInfo(_INDEX), _ENTRIES.dump_json(entries), zipfile.ZIP_DEFLATED)
        for task in tasks:
            zipped.writestr(zipfile.ZipInfo(task.content_digest), task.model_dump_json(), zipfile.ZIP_DEFLATED)


def read_entries(path: Path) -> list[Entry]:
    with zipfile.ZipFile(path) as zipped:
        return _ENTRIES.validate_json(zipped.read(_INDEX))


def read_stored_task(path: Path, digest: str) -> HarborTask:
    with zipfile.ZipFile(path) as zipped:
        return HarborTask.model_validate_json(zipped.read(digest))
