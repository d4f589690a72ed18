"""Finds a team's images and audio, and those of a run."""

from collections.abc import Iterable
from typing import Any

from django.core.files.storage import default_storage
from django.db.models import QuerySet

from runs.models import Media, Run
from runs.protocol.conversation import opening_media
from runs.protocol.media import Part
from runs.queries.texts import traces_of


def media_of(run: Run) -> QuerySet[Media]:
    return Media.objects.filter(team=run.team_id, sha256__in=run.media_uses.values("sha256"))


def media_key(team_id: Any, sha256: str) -> str:
    """Raises FileNotFoundError."""
    if (key := Media.objects.filter(team=team_id, sha256=sha256).values_list("key", flat=True).first()) is None:
        raise FileNotFoundError(f"the team has no image or sound {sha256[:12]}")
    return key


def read_media(team_id: Any, sha256: str) -> bytes:
    """Empty if it is not stored."""
    try:
        with default_storage.open(media_key(team_id, sha256)) as stored:
            return stored.read()
    except FileNotFoundError:
        return b""


def task_media(run: Run, seqs: Iterable[int]) -> dict[int, list[Part]]:
    """By `seq`: what the model was shown before its first reply."""
    if not run.media_uses.exists():
        return {}
    return {seq: opening_media(trace) for seq, trace in traces_of(run, seqs)}
