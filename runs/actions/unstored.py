"""The files that a job made and its worker still keeps. A member can have them stored or discarded."""

import heapq
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from heldout.files import matches
from runs.models import Run, UnstoredFiles
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused

LISTED = 1000
EVERYTHING = "**"


class UnstoredFile(NamedTuple):
    path: str
    size: int
    # Completes a sentence after "because".
    reason: str


def expiry() -> datetime:
    return timezone.now() + timedelta(days=settings.UNSTORED_DAYS)


def record_unstored(run_id: UUID, files: list[UnstoredFile]) -> None:
    if files:
        UnstoredFiles.objects.create(run_id=run_id, kept_until=expiry(), **_summary(files))


@transaction.atomic
def request_storing(member: Membership, run: Run, patterns: list[str]) -> None:
    """The worker does it, since only it has the files. With no pattern, it stores all of them."""
    require_role(member, Role.MEMBER)
    unstored = _locked(run)
    for pattern in patterns if unstored.count <= LISTED else ():
        if not any(matches(pattern, file["path"]) for file in unstored.files):
            raise Refused(f"No file that the worker keeps matches {pattern}.", "patterns")
    unstored.requested, unstored.problem = sorted({*unstored.requested, *(patterns or [EVERYTHING])}), None
    unstored.save(update_fields=["requested", "problem"])
    record(member, "run.store_files", run.id, name=run.name)


@transaction.atomic
def discard_unstored(member: Membership, run: Run) -> None:
    require_role(member, Role.MEMBER)
    unstored = _locked(run)
    if unstored.requested:
        raise Conflict("Some of these files are being stored. Wait for that, and then discard the rest.")
    record(member, "run.discard_files", run.id, name=run.name, files=unstored.count)
    unstored.delete()


@transaction.atomic
def finish_request(run_id: UUID, patterns: list[str], left: list[UnstoredFile] | None, problem: str | None) -> None:
    """`left` is what the worker still keeps, or None if it could not look."""
    rows = UnstoredFiles.objects.select_for_update().filter(run_id=run_id)
    if left == []:
        rows.delete()
    elif unstored := rows.first():
        # More may have been asked for meanwhile.
        requested = [pattern for pattern in unstored.requested if pattern not in patterns]
        # Someone wants these, so they are kept longer, until the problem is fixed.
        later = {"kept_until": expiry()} if problem and left else {}
        rows.update(requested=requested, problem=problem, **later, **(_summary(left) if left else {}))


def _locked(run: Run) -> UnstoredFiles:
    if unstored := UnstoredFiles.objects.select_for_update().filter(run=run, kept_until__gt=timezone.now()).first():
        return unstored
    raise Conflict("No worker keeps files of this run: they have been stored or discarded, or their time is up.")


def _summary(files: list[UnstoredFile]) -> dict[str, object]:
    largest = heapq.nsmallest(LISTED, files, key=lambda file: (-file.size, file.path))
    return {
        "count": len(files),
        "size": sum(file.size for file in files),
        "files": [file._asdict() for file in largest],
    }
