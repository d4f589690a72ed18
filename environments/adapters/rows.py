"""Tasks that are the rows of a framework's own data files, which come with the installed package."""

import json
import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Annotated, Any

from pydantic import BeforeValidator

from environments.adapters.base import Adapter
from environments.adapters.gyms import GymOptions
from environments.episodes import EnvironmentFailure, Message, Split, Task
from environments.splits import with_own_split
from runs.evidence.task_text import text_key
from runs.protocol.text import digest_of

Row = dict[str, Any]
Files = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]

_FIELD = re.compile(r"\$\{([\w.]+)\}")


class RowOptions(GymOptions):
    train_data: Files = []
    val_data: Files = []
    # The fields that tell apart tasks with one prompt.
    hidden: list[str] = []
    # A right reply, for the scripted player. `${a.b}` stands for that field of the row.
    reference: str | None = None


class RowAdapter(Adapter):
    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        fields = {"adapter": self.name, "name": name, "label": f"{self.project}: {name}", "settings": settings}
        return fields | {"evaluation_only": True} if settings.get("val_data") and not settings.get("train_data") else {}


def package_file(name: str) -> Path:
    """In the installed folder, or among the files of an installed distribution. The package's hash covers both."""
    for folder in (Path(os.environ["HELDOUT_PACKAGE"]), Path(sysconfig.get_path("purelib"))):
        if (path := folder / name).is_file() and path.resolve().is_relative_to(folder.resolve()):
            return path
    raise EnvironmentFailure(
        f"The package has no file {name}. Install the folder that holds it. What its .gitignore lists is left out."
    )


def field_of(row: Row, path: str) -> Any:
    value: Any = row
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise EnvironmentFailure(f"A row has no field {path}. It has: {', '.join(row)}.")
        value = value[name]
    return value


def filled(template: str, row: Row) -> str:
    def text(found: re.Match[str]) -> str:
        value = field_of(row, found[1])
        return value if isinstance(value, str) else json.dumps(value)

    return _FIELD.sub(text, template)


class Rows:
    """The validation files are held out, but for the tasks that the training files have too."""

    def __init__(
        self, options: RowOptions, read: Callable[[str], Sequence[Row]], opening: Callable[[Row], list[Message]]
    ) -> None:
        self._options, self._opening = options, opening
        self._files = {name: read(name) for name in dict.fromkeys((*options.train_data, *options.val_data))}

    def row(self, task: Task) -> Row:
        return self._files[task.data["file"]][task.data["row"]]

    def tasks(self, seed: int) -> Iterator[Task]:
        # Files are often sorted by topic or difficulty, and a run may take only the first tasks.
        return iter(Random(seed).sample(self._tasks, len(self._tasks)))

    @cached_property
    def _tasks(self) -> list[Task]:
        training, held_out = self._distinct(self._options.train_data), self._distinct(self._options.val_data)
        if not training:
            return [replace(task, split=Split.HELD_OUT) for task in held_out]
        return with_own_split(training, held_out, _question)

    def _distinct(self, names: list[str]) -> list[Task]:
        tasks: dict[Any, Task] = {}
        for name in names:
            if not len(self._files[name]):
                raise EnvironmentFailure(f"{name} has no rows.")
            for index, row in enumerate(self._files[name]):
                try:
                    task = self._task(row, {"file": name, "row": index})
                except EnvironmentFailure as failure:
                    raise EnvironmentFailure(f"{name}, row {index + 1:,}: {failure}") from None
                tasks.setdefault(text_key(task.text), task)
        return list(tasks.values())

    def _task(self, row: Row, place: dict[str, Any]) -> Task:
        messages, hidden = self._opening(row), self._options.hidden
        state = digest_of([field_of(row, path) for path in hidden])[:16] if hidden else ""
        return Task(str(messages[-1]["content"]) if messages else "", "", place, messages, state)


def _question(task: Task) -> Task:
    asked = [message for message in task.opening if message["role"] not in ("system", "developer")]
    return replace(task, messages=asked)
