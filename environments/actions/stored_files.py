"""Task sets and Python graders are both files that a team keeps once, and that recipes name by hash."""

from typing import Any, TypeVar

from django.core.files.storage import default_storage
from django.db import transaction

from environments.models import GraderFile, TaskSet
from runs.actions.storage import Readable, store
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role

Kept = TypeVar("Kept", TaskSet, GraderFile)


def keep(
    member: Membership, model: type[Kept], path: str, source: Readable, action: str, fields: dict[str, Any]
) -> tuple[Kept, bool]:
    """The row, and whether it is new. The same content gives the same row, so a request can be sent again."""
    require_role(member, Role.MEMBER)
    stored = store(f"teams/{member.team_id}/environments", path, source)
    defaults = {**stored.model_dump(), **fields, "created_by": member.user.username}
    with transaction.atomic():
        row, created = model.objects.get_or_create(team=member.team, sha256=stored.sha256, defaults=defaults)
        if created:
            record(member, action, row.name, sha256=row.sha256)
    if not created and default_storage.exists(row.key):
        default_storage.delete(stored.key)
    elif not created:
        row.key = stored.key
        row.save(update_fields=["key"])
    return row, created
