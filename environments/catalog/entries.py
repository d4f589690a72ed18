"""The catalog, read once from its data files. An entry has no status: that depends on what this console can run."""

import json
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from environments.adapters.base import Adapter
from environments.adapters.registry import FOLDER, built_in_adapters
from environments.check.findings import Family

Text = Annotated[str, Field(min_length=1)]

DATA = Path(__file__).parent / "data"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Link(_Part):
    label: Text
    url: Annotated[str, Field(pattern=r"^https://")]


class Example(_Part):
    kind: Literal["generated", "illustration"] = "illustration"
    prompt: Text
    # Null where the library keeps no reference answer and checks a reply by rule.
    answer: str | None
    # The library, version and seed that produced a generated example.
    source: str | None = None


class Project(_Part):
    id: Text
    name: Text
    # What the entries were checked against.
    checked: Text
    licence: Text
    access: Text
    # What Heldout lacks to run the project's environments itself.
    missing: list[Text] = []
    traps: list[Text] = []
    links: list[Link] = Field(min_length=1)


class Entry(_Part):
    id: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]*$")]
    name: Text
    project: Project
    task: Text
    category: Text
    goals: list[Text] = Field(min_length=1)
    summary: Text
    grading: Text
    example: Example
    # Heldout's own graders that read and pass the reference answers of generated tasks.
    graders: list[str] = []
    evaluation_only: bool = False
    # Its tasks are in images.
    needs_docker: bool = False
    # False where its adapter has run only on tasks that were made in its format.
    has_run: bool = True
    licence: Text
    access: Text
    missing: list[Text] = []
    traps: list[Text] = []
    links: list[Link] = []

    @property
    def family(self) -> str:
        """The entry's name inside its project."""
        return self.id.partition(".")[2]

    @property
    def default_mode(self) -> str:
        return "evaluate" if self.evaluation_only else "train_and_compare"

    @property
    def all_traps(self) -> list[str]:
        return [*self.traps, *self.project.traps]

    @property
    def all_links(self) -> list[Link]:
        return [*self.links, *self.project.links]


def all_entries() -> list[Entry]:
    return list(_entries().values())


def find_entry(entry_id: str) -> Entry | None:
    return _entries().get(entry_id)


@cache
def labels() -> dict[str, dict[str, str]]:
    """For each way to classify an entry, its values and what pages call them."""
    projects = {entry.project.id: entry.project.name for entry in all_entries()}
    return {**_read(DATA / "labels.toml"), "project": projects}


def adapter_of(entry: Entry) -> Adapter | None:
    """None for an entry that is only a reference."""
    return next((adapter for adapter in built_in_adapters() if adapter.project == entry.project.id), None)


def family_of(entry: Entry) -> Family | None:
    adapter = adapter_of(entry)
    return adapter.family(entry.family) if adapter else None


@cache
def _entries() -> dict[str, Entry]:
    projects = _read(DATA / "projects.toml")
    found = [fields for adapter in built_in_adapters() for fields in _adapter_entries(adapter)]
    for fields in _entries_in(sorted(DATA.glob("entries/*.toml"))):
        found.append(fields | {"project": projects[fields["project"]] | {"id": fields["project"]}})
    return {fields["id"]: _entry(fields) for fields in found}


def _adapter_entries(adapter: Adapter) -> Iterator[dict[str, Any]]:
    folder = FOLDER / adapter.name
    main, examples = folder / "catalog.toml", folder / "generated.json"
    if main.exists():
        project = _read(main)["project"] | {"id": adapter.project}
        generated = json.loads(examples.read_bytes()) if examples.exists() else {}
        for fields in _entries_in([main, *sorted(folder.glob("catalog/*.toml"))]):
            yield fields | generated.get(fields["id"], {}) | {"project": project}


def _entries_in(paths: list[Path]) -> Iterator[dict[str, Any]]:
    phrases: dict[str, str] = {}
    for tables in map(_read, paths):
        tables.pop("project", None)
        phrases |= tables.pop("phrases", {})
        shared = tables.pop("shared", {})
        yield from (_expanded(shared | fields, phrases) | {"id": entry_id} for entry_id, fields in tables.items())


def _entry(fields: dict[str, Any]) -> Entry:
    return Entry.model_validate({key: fields["project"][key] for key in ("licence", "access")} | fields)


def _expanded(value: Any, phrases: dict[str, str]) -> Any:
    """`@name` stands for a phrase that several entries share."""
    if isinstance(value, dict):
        return {key: _expanded(item, phrases) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, phrases) for item in value]
    return phrases[value[1:]] if isinstance(value, str) and value.startswith("@") else value


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
