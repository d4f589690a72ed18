"""A backup is a folder. `SHA256SUMS` lists every other file in it, in the form that `sha256sum --check` reads."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from console.services.folder import ServiceError

CONTENTS = "backup.json"
SECRET_KEY = "secret_key"
SUMS = "SHA256SUMS"
FILES = "files"
TABLES = "tables"


class Contents(BaseModel):
    format_version: Literal[1] = 1
    # The moment that the backup shows.
    taken_at: datetime
    # The app and name of each migration that had been applied.
    migrations: list[tuple[str, str]]
    # Each table's columns, in the order of its file.
    tables: dict[str, list[str]]
    runs: int
    unfinished_runs: int
    # Keys that the database named and the storage had already lost.
    missing: list[str]


@dataclass(frozen=True)
class Backup:
    path: Path

    def table(self, name: str) -> Path:
        return self._inner(f"{TABLES}/{name}.tsv.gz")

    def file(self, key: str) -> Path:
        return self._inner(f"{FILES}/{key}")

    def secret_key(self) -> str:
        return (self.path / SECRET_KEY).read_text().removesuffix("\n")

    def files(self) -> Iterator[tuple[str, str]]:
        """The key and SHA-256 of each stored file."""
        return (
            (name.removeprefix(f"{FILES}/"), sha256) for name, sha256 in self._sums() if name.startswith(f"{FILES}/")
        )

    def seal(self, contents: Contents, secret_key: str) -> None:
        """Writes the checksums, and flushes every file to disk."""
        (self.path / CONTENTS).write_text(contents.model_dump_json(indent=2) + "\n")
        (self.path / SECRET_KEY).touch(0o600)
        (self.path / SECRET_KEY).write_text(secret_key + "\n")
        with (self.path / SUMS).open("w") as sums:
            for path in self._payload():
                with path.open("rb") as file:
                    sums.write(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.relative_to(self.path)}\n")
                    os.fsync(file.fileno())
            sums.flush()
            os.fsync(sums.fileno())

    def checked(self) -> Contents:
        """The backup's contents, once every file has been checked against its hash."""
        if not (self.path / SUMS).is_file():
            raise ServiceError(f"{self.path} is not a whole backup: it has no {SUMS}.")
        listed = 0
        for name, sha256 in self._sums():
            self._check(name, sha256)
            listed += 1
        # A list that was cut short would restore without the files beyond the cut. `seal` lists this one last.
        if not listed or name != CONTENTS:
            raise self._damaged(SUMS, "is incomplete")
        try:
            return Contents.model_validate_json((self.path / CONTENTS).read_bytes())
        except ValidationError:
            raise ServiceError(f"{self.path} was made by a later version of Heldout; restore it with that.") from None

    def _payload(self) -> Iterator[Path]:
        for top in (FILES, TABLES):
            yield from (Path(folder, name) for folder, _, names in os.walk(self.path / top) for name in names)
        yield from (self.path / SECRET_KEY, self.path / CONTENTS)

    def _sums(self) -> Iterator[tuple[str, str]]:
        with (self.path / SUMS).open(errors="replace") as sums:
            for line in filter(None, map(str.rstrip, sums)):
                sha256, _, name = line.partition("  ")
                yield name, sha256

    def _check(self, name: str, sha256: str) -> None:
        if not (name and name.isprintable()):
            raise self._damaged(SUMS, "cannot be read")
        if not self._inner(name).is_file():
            raise self._damaged(name, "is missing")
        with self._inner(name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise self._damaged(name, "has changed")

    def _inner(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ServiceError(f"A backup cannot hold {name!r}, which leads out of its folder.")
        return self.path / name

    def _damaged(self, name: str, how: str) -> ServiceError:
        return ServiceError(f"The backup in {self.path} is damaged: {name} {how}. Nothing was restored.")
