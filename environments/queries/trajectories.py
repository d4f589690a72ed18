"""A run's transcripts as ATIF trajectories."""

import json
from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet
from zipstream import ZIP_DEFLATED, ZipStream

from environments.harbor.atif import trajectory_of
from runs.models import Attempt, Run
from runs.protocol.conversation import SPOKEN
from runs.protocol.results import ResultRow
from runs.queries.batches import TRACE_BATCH, in_order
from runs.queries.results import RESULT_COLUMNS
from teams.refusals import Conflict

# Where a run states each harness's version: in a managed job's provenance, or in a self-reported run's `config`.
VERSIONS = "harnesses"


def trajectories(run: Run, attempts: QuerySet[Attempt]) -> Iterator[tuple[str, bytes]]:
    """The name and content of a file for each attempt that has a transcript."""
    traced = attempts.filter(has_trace=True, trace__content__has_any_keys=SPOKEN)
    if "traces" in run.pruned:
        raise Conflict("The traces were pruned by retention, so there is no trajectory.")
    if not traced.exists():
        raise Conflict("No transcript is stored for the attempts asked for, so there is no trajectory.")
    return (_file(run, row) for row in in_order(traced, *RESULT_COLUMNS, "trace__content", batch=TRACE_BATCH))


def zipped(files: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
    archive = ZipStream(compress_type=ZIP_DEFLATED)
    for name, content in files:
        archive.add(content, name)
        yield from archive.all_files()
    yield from archive.footer()


def _file(run: Run, values: dict[str, Any]) -> tuple[str, bytes]:
    row, seq = ResultRow.model_validate(values), values["seq"]
    agent = {"name": row.harness or "heldout", "version": _version(run, row.harness), "model_name": run.model_label}
    trajectory = trajectory_of(row, values["trace__content"], f"{run.id}/{seq}", agent)
    return f"{row.phase}-{seq}.json", json.dumps(trajectory, indent=2, ensure_ascii=False).encode()


def _version(run: Run, harness: str | None) -> str:
    manifest = run.evidence.manifest if hasattr(run, "evidence") else None
    found: Any = (manifest["provenance"] if manifest else run.config).get(VERSIONS)
    for key in (harness, "version"):
        found = found.get(key) if isinstance(found, dict) else found
    return found if isinstance(found, str) else "unknown"
