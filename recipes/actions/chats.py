"""A chat with a run's base and trained model.

A run of its own holds the two models, so it is limited, billed, stopped and cleaned up as any run is. The turns belong
to the trained run, so they outlast that one.
"""

from collections.abc import Sequence
from typing import Annotated, Any
from uuid import UUID, uuid4

from django.core.files.base import ContentFile, File
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import QuerySet
from pydantic import Field, StrictInt

from environments import media
from environments.hub import TOKEN_SECRET
from heldout.media import MAX_MEDIA_BYTES, media_type
from recipes.actions.launch import launch_once
from recipes.compile import CANDIDATE_INPUT, JOB_ENVIRONMENT, is_loaded
from recipes.models import Chat, ChatTurn
from recipes.plans.custom import pin_to_training_worker
from recipes.plans.plan import Plan, spending_limit_of
from recipes.queries.recipes import MODEL_INPUT
from recipes.queries.trained import Trained, get_trained, outputs_in
from recipes.requests import MAX_REPLY_CHARACTERS, Limits
from recipes.side_by_side import SIDES, Answer, ChatJob, Question
from runs.actions.launch import lock_team
from runs.actions.media import keep_media
from runs.actions.outputs import masker_for
from runs.models import Run
from runs.protocol.media import Part
from runs.protocol.spec import WORKER_PYTHON, Input, RunSpec
from runs.protocol.text import storable, storable_text
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.media import read_media
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused
from teams.validation import Body, validated

COMMAND = [WORKER_PYTHON, "-I", "-u", "-m", "training.side_by_side"]
IDLE_SECONDS, MAX_IDLE_SECONDS = 300, 3600
MAX_TURNS, MAX_FILES = 200, 8


class NewChat(Limits):
    idle_timeout: Annotated[StrictInt, Field(ge=1, le=MAX_IDLE_SECONDS)] = Field(
        IDLE_SECONDS, description="It ends after this many seconds with nothing to answer."
    )


class NewTurn(Body):
    message: Annotated[str, Field(min_length=1, max_length=MAX_REPLY_CHARACTERS)]
    conversation: UUID | None = Field(None, description="An earlier turn's. By default, a new one begins.")
    environment: str | None = Field(None, description="In a mix, whose prompt settings a new conversation has.")
    files: list[UUID] = Field([], max_length=MAX_FILES, description="Uploads of images or audio, shown before it.")


def open_chats(run: Run) -> QuerySet[Chat]:
    """At most one."""
    return run.chats.filter(closed=False, run__status__in=[Status.QUEUED, Status.RUNNING])


def conversation_of(run: Run, conversation: str | None = None) -> QuerySet[ChatTurn]:
    """Its turns, or without one all the run's."""
    turns = run.chat_turns.select_related("chat__run").defer("chat__run__spec").order_by("id")
    try:
        return turns.filter(conversation=UUID(conversation)) if conversation else turns
    except ValueError:
        raise Refused("conversation must be the id of a conversation.", "conversation") from None


def job_of(trained: Trained) -> ChatJob:
    if trained.run.kind != RunKind.MANAGED:
        raise Conflict("A worker never runs what a bundle holds, so an imported run has no chat. Reproduce it first.")
    recipe, described = trained.recipe, trained.manifest.provenance.get("model", {})
    return ChatJob(
        model=recipe.model,
        model_digest=described.get("digest"),
        method=recipe.trainer.method,
        prompts={name or "": each.prompt for name, each in recipe.by_environment().items()},
        temperature=recipe.evaluation.temperature,
    )


@transaction.atomic
def start_chat(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """Returns the run that holds the models. If one is under way, the team shares it, and its limits stand."""
    require_role(member, Role.MEMBER)
    request, trained = validated(NewChat, body), get_trained(run)
    lock_team(member)
    if chat := open_chats(run).first():
        return chat.run
    asked = {"chat": str(run.id)} | request.model_dump(mode="json")
    started = launch_once(member, idempotency_key, asked, lambda: _plan(member, trained, request))
    Chat.objects.get_or_create(run=started, defaults={"trained": run, "idle_timeout": request.idle_timeout})
    return started


def _plan(member: Membership, trained: Trained, request: NewChat) -> Plan:
    job, outputs = job_of(trained), outputs_in(trained.run, trained.folder)
    trained.require_sound_evidence()
    files = [each.as_stored_file().model_copy(update={"path": name}) for name, each in outputs.items()]
    weights = Input(name=CANDIDATE_INPUT, files=[f for f in files if is_loaded(f.path)], origin=f"run {trained.run.id}")
    training = trained.run.specification
    spec = RunSpec(
        command=COMMAND,
        env=JOB_ENVIRONMENT,
        gpus=min(training.gpus, 1),
        secrets=[TOKEN_SECRET] if job.model.gated else [],
        inputs=[weights, *(item for item in training.inputs if item.name == MODEL_INPUT)],
        # Each reply is stored as it is made, so there is nothing to save.
        grace_seconds=0,
        job=job.model_dump(mode="json"),
        chat_with=str(trained.run.id),
    )
    run = Run(kind=RunKind.CUSTOM, name=f"Chat with {trained.run.name}"[:200], spec=spec.model_dump(mode="json"))
    run.spending_limit, run.time_limit = spending_limit_of(member, request), request.time_limit
    run.model_label = job.model.id[:200]
    return pin_to_training_worker(Plan(runs=[run]), "A chat")


@transaction.atomic
def ask(member: Membership, run: Run, body: object, attached: Sequence[File] = ()) -> ChatTurn:
    """Never starts a chat, or a script that kept asking would spend one limit after another."""
    require_role(member, Role.MEMBER)
    request = validated(NewTurn, body)
    chat = open_chats(run).select_for_update(of=["self"]).first()
    if chat is None:
        raise Conflict("No worker holds these models now. Start a chat, with a spending limit, and send this again.")
    conversation = request.conversation or uuid4()
    earlier = list(run.chat_turns.filter(conversation=conversation).values_list("environment", flat=True))
    if request.conversation and not earlier:
        raise Refused(f"This run has no conversation {request.conversation}.", "conversation")
    if len(earlier) >= MAX_TURNS:
        raise Conflict(f"A conversation has at most {MAX_TURNS} turns. Start a new one.", "conversation")
    names = earlier[:1] or [each.name for each in run.managed.job.recipe.members] or [""]
    if request.environment not in (None, *names):
        raise Refused(f"It must be {' or '.join(names) or 'left out, as the run had only one'}.", "environment")
    return run.chat_turns.create(
        chat=chat,
        conversation=conversation,
        environment=request.environment or names[0],
        # Viewers read conversations too.
        message=masker_for(run.team_id).sentence(storable_text(request.message)),
        media=_kept(run, [*attached, *(_uploaded(member, each) for each in request.files)]),
        created_by=member.user,
    )


def _uploaded(member: Membership, upload_id: UUID) -> File:
    if (upload := member.team.uploads.filter(pk=upload_id).first()) is None:
        raise Refused(f"The team has no upload {upload_id}.", "files")
    with default_storage.open(upload.key) as stored:
        return ContentFile(stored.read(MAX_MEDIA_BYTES + 1), upload.path)


def modalities_in(trained: Trained) -> list[str]:
    """What its model took besides text."""
    return list(trained.manifest.provenance.get("modalities", ()))


def _kept(run: Run, files: Sequence[File]) -> list[Part]:
    if len(files) > MAX_FILES:
        raise Refused(f"A message has at most {MAX_FILES} files.", "files")
    kinds, plain = modalities_in(get_trained(run)) if files else [], list[tuple[Part, bytes]]()
    for file in files:
        if not kinds:
            raise Refused("This run's model takes only text.", "files")
        if len(data := file.read(MAX_MEDIA_BYTES + 1)) > MAX_MEDIA_BYTES:
            raise Refused(f"{file.name} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB.", "files")
        is_audio = "image" not in kinds or ("audio" in kinds and str(media_type(data)).startswith("audio"))
        try:
            plain.append(media.plain_audio(data) if is_audio else media.plain_image(data))
        except media.MediaError as error:
            raise Refused(f"{file.name} {error.cause}.", "files") from None
    if by_hash := {part["sha256"]: data for part, data in plain}:
        keep_media(run.team_id, by_hash, by_hash.__getitem__, run_id=run.id)
    return [part for part, _ in plain]


def _asked(turn: ChatTurn) -> dict[str, Any]:
    content = [*turn.media, media.text(turn.message)] if turn.media else turn.message
    return {"role": "user", "content": media.inline(content, lambda part: read_media(turn.run.team_id, part["sha256"]))}


@transaction.atomic
def next_question(chat_id: UUID, *, close: bool) -> Question | None:
    """If there is none, `close` ends the chat. A turn that arrives just then is either answered or refused."""
    chat = Chat.objects.select_for_update().get(pk=chat_id) if close else None
    turn = ChatTurn.objects.filter(chat=chat_id, trained__isnull=True).order_by("id").first()
    if turn is None:
        if chat:
            chat.closed = True
            chat.save()
        return None
    # A turn that one side could not answer is left out for both, so that they are always asked the same.
    before = turn.run.chat_turns.filter(conversation=turn.conversation, id__lt=turn.id).order_by("id")
    whole = [each for each in before if each.status == "answered"]
    messages: dict[str, list[dict[str, Any]]] = {side: [] for side in SIDES}
    for side, own in messages.items():
        for each in whole:
            own.append(_asked(each))
            own.append({"role": "assistant", "content": getattr(each, side)["text"]})
        own.append(_asked(turn))
    return Question.model_validate({"turn": turn.id, "environment": turn.environment, "messages": messages})


def store_answer(holder: Run, answer: Answer) -> None:
    reply = storable(answer.reply.model_dump())
    reply["text"] = reply["text"] and masker_for(holder.team_id).sentence(reply["text"])
    ChatTurn.objects.filter(chat=holder.id, pk=answer.turn).update(**{answer.side: reply})
