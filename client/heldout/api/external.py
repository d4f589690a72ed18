"""Reporting results that were made elsewhere: as events, or as other tools' logs."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.api.requests import Requests
from heldout.api.types import (
    FilePath,
    Json,
    Run,
)
from heldout.capture.lines import EventBuffer
from heldout.errors import HeldoutError
from heldout.media import inlined
from heldout.reporting import event_line

if TYPE_CHECKING:
    pass

JSON_LINES = "application/x-ndjson"
BATCH_BYTES = 4 * 1024 * 1024
BATCH_EVENTS = 5000
_LOG_ENDINGS = (".eval", ".json", ".jsonl")


class External(Requests):
    def send_events(self, run_id: str, events: Iterable[Mapping[str, Any]]) -> Json:
        """Report an external run's events, in batches. A rejection's `index` is its place among `events`."""
        total: dict[str, Any] = {"accepted": 0, "duplicates": 0, "rejected": []}
        spool, offset, first = uuid.uuid4().hex, 0, 0
        for lines in _batches(events):
            data = b"".join(lines)
            receipt = self.send("POST", f"runs/{run_id}/events/", data, JSON_LINES, spool=spool, offset=offset)
            total["accepted"] += receipt["accepted"]
            total["duplicates"] += receipt["duplicates"]
            total["rejected"] += [{**each, "index": first + each["index"]} for each in receipt["rejected"]]
            offset, first = offset + len(data), first + len(lines)
        return total

    def send_output(self, run_id: str, name: str, path: FilePath, **facts: Any) -> Json:
        """Stores a file as an output of an external run. `facts` may give `written_at` and `writing`."""
        route = f"runs/{run_id}/output-file/"
        return self.send("PUT", route, Path(path), "application/octet-stream", path=name, **facts)

    def heartbeat(self, run_id: str) -> Json:
        """`stop` in the answer is true once someone has pressed Stop."""
        return self.post(f"runs/{run_id}/heartbeat/")

    def finish(self, run_id: str, status: str = "succeeded", **fields: Any) -> Run:
        return self.post(f"runs/{run_id}/finish/", {"status": status, **fields})

    def import_logs(
        self,
        *paths: FilePath,
        baseline: FilePath | Sequence[FilePath] = (),
        score: str | Sequence[str] = (),
        name: str | None = None,
        model: str | None = None,
    ) -> Run:
        """One model's logs from Inspect, verifiers or lm-eval, as a self-reported run. A path may be a folder.

        With another model's as `baseline`, the run has a verdict. If several scores could count, the error lists them.
        """
        if not paths:
            raise HeldoutError("Give a log, or a folder of logs.")
        query = {"name": name, "model": model, "score": [score] if isinstance(score, str) else list(score)}
        before = [baseline] if isinstance(baseline, (str, os.PathLike)) else baseline
        sides = {"baseline/": before, "evaluation/": paths} if before else {"": paths}
        if not before and len(paths) == 1 and _is_archive(archive := Path(paths[0])):
            return self.send("POST", "eval-logs/", archive, "application/octet-stream", **query)
        files = {
            # Numbered, since each of verifiers' folders has the same file names.
            f"{side}{f'{count}/' if len(given) > 1 else ''}{inner}": file
            for side, given in sides.items()
            for count, path in enumerate(given, 1)
            for inner, file in _logs_at(Path(path)).items()
        }
        with tempfile.TemporaryDirectory() as scratch:
            zip_files(files, archive := Path(scratch, "logs.zip"))
            return self.send("POST", "eval-logs/", archive, "application/zip", **query)


def zip_files(files: Mapping[str, Path], archive: Path) -> None:
    """With no dates, so that the same files give the same bytes and the console knows them again."""
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, path in files.items():
            entry = zipfile.ZipInfo(os.fsencode(name).decode(errors="replace"))
            entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, path.stat().st_size
            with path.open("rb") as source, zipped.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def _is_archive(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in _LOG_ENDINGS


def _logs_at(path: Path) -> dict[str, Path]:
    """A file comes with the summary beside it, which names the model."""
    if path.is_dir():
        found = [each for each in sorted(path.rglob("*")) if each.suffix.lower() in _LOG_ENDINGS and each.is_file()]
        if not found:
            raise HeldoutError(f"{path} holds no .eval, .json or .jsonl file.")
        return {each.relative_to(path).as_posix(): each for each in found}
    if not path.exists():
        raise HeldoutError(f"There is no file or folder {path}.")
    if _is_archive(path):
        raise HeldoutError(f"{path} is not a .eval, .json or .jsonl file. An archive can only be imported by itself.")
    summaries = ["metadata.json", f"results_{path.stem.rpartition('_')[2]}.json"] if path.suffix == ".jsonl" else []
    return {each.name: each for each in (path, *map(path.with_name, summaries)) if each.is_file()}


def _batches(events: Iterable[Mapping[str, Any]]) -> Iterator[list[bytes]]:
    lines: list[bytes] = []
    size = 0
    for event in events:
        buffer = EventBuffer()
        buffer.add(event_line(inlined(event)).encode())
        lines.append(buffer.line() + b"\n")
        size += len(lines[-1])
        if size >= BATCH_BYTES or len(lines) == BATCH_EVENTS:
            yield lines
            lines, size = [], 0
    if lines:
        yield lines
