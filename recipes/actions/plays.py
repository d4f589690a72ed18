"""A play runs an environment's code, so a worker hosts it. It takes no slot and only a judge costs money."""

from django.db import transaction
from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from recipes.models import Play, PlayStatus
from recipes.queries.plays import plays_of, setup_for, why_closed, worker_for
from recipes.requests import Move, PlayRequest
from runs.actions.launch import wake_workers
from runs.actions.media import release_media
from runs.protocol.text import MAX_DEPTH, storable
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused
from teams.validation import validated


@transaction.atomic
def open_play(member: Membership, body: object) -> Play:
    """Replaces the member's last play."""
    require_role(member, Role.MEMBER)
    request = validated(PlayRequest, body)
    setup = setup_for(member, request)
    # Two tabs at once would otherwise both find no earlier play.
    Membership.objects.select_for_update(no_key=True).get(pk=member.pk)
    _delete(plays_of(member))
    play = Play.objects.create(
        member=member,
        worker=worker_for(setup),
        table=setup.model_dump(mode="json"),
        move=Move(next_task=True).model_dump(),
        **request.model_dump(),
    )
    wake_workers()
    return play


@transaction.atomic
def make_move(member: Membership, play: Play, body: object) -> Play:
    require_role(member, Role.MEMBER)
    try:
        move = validated(Move, storable(body))
    except RecursionError:
        raise Refused(f"The arguments are nested more than {MAX_DEPTH} levels deep.", "arguments") from None
    play = get_object_or_404(plays_of(member).select_for_update(), pk=play.pk)
    if reason := why_closed(play):
        raise Conflict(reason)
    if play.status == PlayStatus.WORKING:
        raise Conflict("The environment has not answered the last move yet.")
    if play.judgement and not move.next_task:
        raise Conflict("This episode has ended. Go on to the next task.")
    names = [tool["function"]["name"] for tool in play.tools]
    if move.tool and move.tool not in names:
        raise Refused(f"There is no tool {move.tool!r}. This task has {', '.join(names) or 'none'}.", "tool")
    play.status, play.move, play.note = PlayStatus.WORKING, move.model_dump(), None
    play.save(update_fields=["status", "move", "note"])
    wake_workers()
    return play


@transaction.atomic
def close_play(member: Membership, play: Play) -> None:
    _delete(plays_of(member).filter(pk=play.pk))
    wake_workers()


def _delete(plays: QuerySet[Play]) -> None:
    for play_id in plays.values_list("pk", flat=True):
        release_media(play_id)
    plays.delete()
