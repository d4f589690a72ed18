"""Stores a team's images and audio once by hash, notes what uses them, and removes those that nothing uses."""

import io
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any
from uuid import UUID

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Exists, OuterRef

from heldout.media import MAX_PIXELS, file_name, media_type
from runs.actions.locks import advisory_lock
from runs.actions.storage import store
from runs.evidence.excerpts import can_be_shown
from runs.models import Media, MediaUse, PendingDeletion
from teams.models import Team
from teams.refusals import Refused

BATCH = 2000


@transaction.atomic
def use_media(
    team_id: Any, hashes: Collection[str], *, run_id: UUID | None = None, owner: UUID | None = None
) -> set[str]:
    """Keeps these files for as long as the run or the owner exists. Returns those that the team lacks."""
    advisory_lock(f"heldout: media {team_id}", shared=True)
    missing, left = set(hashes), iter(hashes)
    while batch := list(islice(left, BATCH)):
        uses = [MediaUse(team_id=team_id, sha256=sha256, run_id=run_id, owner=owner) for sha256 in batch]
        MediaUse.objects.bulk_create(uses, ignore_conflicts=True)
        missing -= set(Media.objects.filter(team=team_id, sha256__in=batch).values_list("sha256", flat=True))
    return missing


def store_media(team_id: Any, hashes: Iterable[str], read: Callable[[str], bytes]) -> int:
    """Call in the transaction of `use_media`, with what it returned. Stores all or none, and returns their size."""
    rows: list[Media] = []
    try:
        # In one order, so that two transactions which store the same files cannot deadlock.
        for sha256 in sorted(hashes):
            if not (kind := media_type(data := read(sha256))):
                raise Refused("The file is not PNG, JPEG, GIF, WebP, WAV, FLAC, Ogg, MP3 or M4A.")
            if kind.startswith("image") and not can_be_shown(data):
                raise Refused(f"The image is damaged, or has more than {MAX_PIXELS // 10**6} million pixels.")
            stored = store(f"teams/{team_id}/media", file_name(sha256, kind), io.BytesIO(data), len(data))
            rows.append(Media(team_id=team_id, media_type=kind, **stored.model_dump()))
            if stored.sha256 != sha256:
                raise Refused(f"The file {sha256[:12]} does not match its hash.")
    except BaseException:
        for row in rows:
            default_storage.delete(row.key)
        raise
    for first in range(0, len(rows), BATCH):
        Media.objects.bulk_create(batch := rows[first : first + BATCH], ignore_conflicts=True)
        kept = Media.objects.filter(team=team_id, sha256__in=[row.sha256 for row in batch]).values_list(
            "key", flat=True
        )
        for key in {row.key for row in batch} - set(kept):
            default_storage.delete(key)
    return sum(row.size for row in rows)


def keep_media(team_id: Any, hashes: Collection[str], read: Callable[[str], bytes], **user: UUID) -> None:
    with transaction.atomic():
        store_media(team_id, use_media(team_id, hashes, **user), read)


def release_media(owner: UUID) -> None:
    """Call in the transaction that deletes the owner."""
    MediaUse.objects.filter(owner=owner).delete()


def discard_unused_media(team_id: Any = None) -> list[PendingDeletion]:
    """It passes over a team that is storing media just now, so the reconciler repeats it."""
    pending = []
    for team in [team_id] if team_id else Team.objects.values_list("pk", flat=True):
        with transaction.atomic():
            uses = MediaUse.objects.filter(team=team, sha256=OuterRef("sha256"))
            unused = Media.objects.filter(~Exists(uses), team=team)
            if unused.exists() and advisory_lock(f"heldout: media {team}", wait=False):
                keys = unused.values_list("key", flat=True)
                pending += PendingDeletion.objects.bulk_create([PendingDeletion(key=key) for key in keys], BATCH)
                unused.delete()
    return pending
