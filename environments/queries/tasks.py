"""The tasks of a stored set, a page at a time."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from django.core.files.storage import default_storage

from environments.episodes import Split
from environments.models import GraderFile, TaskSet
from environments.task_sets.stored import TASKS_FILE, StoredTask
from teams.refusals import Conflict, Refused


@dataclass(frozen=True)
class TaskPage:
    tasks: list[StoredTask]
    # Where in the file the next page starts. None on the last.
    next_cursor: int | None


def open_stored(row: TaskSet | GraderFile) -> IO[bytes]:
    try:
        return default_storage.open(row.key)
    except FileNotFoundError:
        raise Conflict(f"The storage no longer has {row.name}. Upload it again.") from None


def task_page(task_set: TaskSet, query: Mapping[str, Any], size: int) -> TaskPage:
    """`query` may have `split`, `q` and `cursor`."""
    split, words, cursor = (query.get(name, "") for name in ("split", "q", "cursor"))
    if task_set.path != TASKS_FILE:
        raise Conflict(f"{task_set.name} does not hold questions and answers.")
    if split and split not in list(Split):
        raise Refused(f"split must be one of {', '.join(Split)}.", "split")
    # Keys are sorted, so the split ends each line.
    ending, needle = f'{split}"}}\n'.encode(), json.dumps(words.strip(), ensure_ascii=False)[1:-1].casefold()
    tasks: list[StoredTask] = []
    with open_stored(task_set) as file:
        position = _seek(file, cursor)
        for line in iter(file.readline, b""):
            if line.endswith(ending) and (not needle or needle in line.decode().casefold()):
                task = StoredTask.from_line(line)
                if words.strip().casefold() in f"{task.task().text}\n{task.answer}".casefold():
                    if len(tasks) == size:
                        return TaskPage(tasks, position)
                    tasks.append(task)
            position += len(line)
    return TaskPage(tasks, None)


def _seek(file: IO[bytes], cursor: str) -> int:
    if not cursor:
        return 0
    if cursor.isdecimal() and len(cursor) < 12 and int(cursor):
        file.seek(int(cursor) - 1)
        if file.read(1) == b"\n":
            return int(cursor)
    raise Refused("This cursor is not from this list. Start again from the first page.", "cursor")
