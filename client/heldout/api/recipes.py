"""Task sets, graders, endpoints, recipes and sweeps."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from heldout.api.requests import LARGEST_PAGE, POLL_SECONDS, Requests
from heldout.api.types import (
    FilePath,
    Json,
    PlacedLimits,
    Recipe,
    RecipeOptions,
    Run,
    SavedFile,
    Setting,
    Split,
    StoredTask,
    Sweep,
    TaskOptions,
    TaskSet,
)
from heldout.errors import HeldoutError
from heldout.files import grader_content
from heldout.media import inlined
from heldout.reporting import to_json

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Recipes(Requests):
    def task_sets(self) -> list[TaskSet]:
        return list(self.rows("task-sets/"))

    def task_set(self, task_set_id: str) -> TaskSet:
        return self.get(f"task-sets/{task_set_id}/")

    def add_task_set(
        self, *sources: FilePath | Iterable[Json], name: str | None = None, **options: Unpack[TaskOptions]
    ) -> TaskSet:
        """From files, folders or rows such as `frame.to_dict("records")`. The same tasks give the same set again."""
        files = [{"upload": self._upload_tasks(source)["id"]} for source in sources]
        return self.post("task-sets/", {"files": files, "name": name, "options": options})

    def _upload_tasks(self, source: FilePath | Iterable[Json]) -> Json:
        if isinstance(source, (str, os.PathLike)):
            return self.upload_task_file(source)
        lines = "".join(to_json(_without_gaps(row)) + "\n" for row in source)
        return self.send("POST", "uploads/", lines.encode(), "application/octet-stream", name="tasks.jsonl")

    def add_dataset(
        self,
        dataset: str,
        config: str | None = None,
        *,
        test_split: str | None = None,
        revision: str | None = None,
        name: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> TaskSet:
        """A task set from a dataset on the Hugging Face Hub, such as `add_dataset("openai/gsm8k", "main")`."""
        asked = {"dataset": dataset, "config": config, "test_split": test_split, "revision": revision}
        return self.post("task-sets/", {**self.post("task-sets/dataset/", asked), "name": name, "options": options})

    def tasks(self, task_set_id: str, *, split: Split | None = None, q: str | None = None) -> list[StoredTask]:
        return list(self.rows(f"task-sets/{task_set_id}/tasks/", split=split, q=q, limit=LARGEST_PAGE))

    def save_media(self, sha256: str, to: FilePath) -> SavedFile:
        """The image or sound that a part of a task or a transcript names."""
        return self.download(f"media/{quote(sha256)}/", to, sha256=sha256)

    def upload_grader(self, path: FilePath, *others: FilePath) -> Json:
        """A file of reward functions, with the files beside it that it imports, and with `others`."""
        content = grader_content(Path(path), list(map(Path, others)))
        return self.send("POST", "graders/", content, "application/octet-stream", name=Path(path).name)

    def check_grader(
        self, replies: Iterable[Mapping[str, Any]], grader: Any = None, model: Any = None, **limits: Any
    ) -> Json:
        """Try a grader on replies, each with `reply`, `expected` and perhaps `outcome`, and wait for the results."""
        check = self.post("grader-checks/", {"replies": list(replies), "grader": grader, "model": model, **limits})
        while check["status"] == "working":
            time.sleep(POLL_SECONDS)
            check = self.get(f"grader-checks/{check['id']}/")
        if check["problem"]:
            raise HeldoutError(check["problem"])
        return check

    def add_endpoint(self, name: str, url: str, model: str, **fields: Any) -> Json:
        """An OpenAI-compatible server. `fields` are `input_price`, `output_price` and perhaps `secret`."""
        return self.post("endpoints/", {"name": name, "url": url, "model": model, **fields})

    def recipes(self) -> list[Recipe]:
        return list(self.rows("recipes/"))

    def recipe(self, recipe_id: str, *, cluster: str | None = None) -> Recipe:
        """With `cluster`, its availability is that on the cluster."""
        return self.get(_path(recipe_id), cluster=cluster)

    def save_recipe(self, recipe: Json | FilePath) -> Recipe:
        """A recipe's TOML or JSON file, or the same as a dictionary. An id that is in use gets a new version."""
        if isinstance(recipe, Mapping):
            return self.post("recipes/", recipe)
        return self.send("POST", "recipes/", Path(recipe), "application/toml")

    def export_recipe(self, recipe_id: str, to: FilePath) -> SavedFile:
        """As JSON if the file's name ends so, and otherwise as TOML."""
        kind = "json" if Path(to).suffix.lower() == ".json" else "toml"
        return self.download(f"{_path(recipe_id)}export/", to, format=kind)

    def qualify(self, recipe_id: str, **limits: Unpack[PlacedLimits]) -> Run:
        """Starts the small run that makes a recipe available."""
        return self.post(f"{_path(recipe_id)}qualify/", limits)

    def launch_recipe(self, recipe_id: str, **options: Unpack[RecipeOptions]) -> Run:
        return self.post("runs/", {"recipe": recipe_id, **options})

    def launch_sweep(
        self, recipe_id: str, values: Mapping[str, Sequence[Setting]], **options: Unpack[RecipeOptions]
    ) -> Sweep:
        """An arm for each combination of `values`, such as `{"learning_rate": [1e-4, 3e-4]}`, under one limit."""
        settings = options.get("settings", {}).copy()
        if "validation_tasks" not in settings and all(len(each) < 2 for each in values.values()):
            raise HeldoutError("A sweep needs several values of a setting.")
        settings["overrides"] = {**settings.get("overrides", {}), **{name: list(values[name]) for name in values}}
        options["settings"] = settings
        return self.sweep(self.launch_recipe(recipe_id, **options)["id"])

    def sweeps(self) -> list[Sweep]:
        return list(self.rows("sweeps/"))

    def sweep(self, sweep_id: str) -> Sweep:
        return self.get(f"sweeps/{sweep_id}/")

    def stop_sweep(self, sweep_id: str) -> Sweep:
        return self.post(f"sweeps/{sweep_id}/stop/")

    def wait_for_sweep(self, sweep_id: str) -> Sweep:
        while (sweep := self.sweep(sweep_id))["status"] in ("queued", "running", "stopping"):
            time.sleep(POLL_SECONDS)
        return sweep


def _path(recipe_id: str) -> str:
    return f"recipes/{quote(recipe_id, safe='@')}/"


def _without_gaps(row: Json) -> Json:
    """pandas gives NaN for an empty cell, which must not become an answer."""
    if not isinstance(row, Mapping):
        raise HeldoutError('Each task is a dictionary of its columns. For a DataFrame, give frame.to_dict("records").')
    return {
        name: None if isinstance(value, float) and value != value else inlined(value) for name, value in row.items()
    }
