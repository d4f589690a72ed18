"""Stores and removes a run's outputs. While a job runs, the version that each change displaces is kept too."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from uuid import UUID

from django.core.files.storage import default_storage
from django.db import transaction
from django.utils import timezone

from heldout.files import UNFINISHED_FOLDER
from runs.actions.ingest import lock_open_run
from runs.actions.locks import lock_run
from runs.actions.output_contents import Contents
from runs.actions.storage import BLOCK_BYTES, Readable, store
from runs.models import EarlierOutput, Output, Run
from runs.models.files import OutputVersion
from runs.protocol.fields import LATER_FOLDER, inner_path
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.unfinished_saves import plan_rollback
from runs.runtimes.masking import Masker
from teams.keys import decrypt
from teams.models import Endpoint, Membership, Secret
from teams.refusals import Conflict, Forbidden, Refused

# A recipe's job publishes whole checkpoints, and checks their hashes when it resumes.
_ROLLED_BACK = (RunKind.CUSTOM, RunKind.EXTERNAL)


def masker_for(team_id: UUID, *others: str) -> Masker:
    """A job may hold any of the team's secrets. An external one also holds the token that it reports with."""
    values = list(others)
    keys = Endpoint.objects.filter(team=team_id).exclude(key_ciphertext=None).values_list("name", "key_ciphertext")
    for name, ciphertext in Secret.objects.filter(team=team_id).values_list("name", "ciphertext").union(keys, all=True):
        # A secret that cannot be read any more must not cost a run its events.
        with suppress(Refused):
            values.append(decrypt(ciphertext, name))
    return Masker(values)


@dataclass(frozen=True)
class Origin:
    """What the sender knows of a file."""

    size: int = 0
    written_at: datetime = field(default_factory=timezone.now)
    writing: bool = False
    # Where it lies on this host, once its job has ended.
    location: Path | None = None
    # The secrets that the job holds, which need not be the team's any more.
    secrets: Collection[str] = ()


def store_output(run_id: UUID | str, path: str, source: Readable, origin: Origin | None = None) -> Output:
    """Store a file, replacing an earlier version of it only once the new one has arrived."""
    new, contents = _receive(run_id, path, source, origin or Origin())
    try:
        with transaction.atomic():
            run = lock_open_run(run_id)
            if old := run.outputs.filter(path=new.path).first():
                _retire(run, old, keep=not contents.extends(old) or (new.writing and new.size > old.size))
            run.earlier_outputs.filter(path=new.path).update(removed_at=None)
            new.save()
    except Conflict:
        default_storage.delete(new.key)
        raise
    return new


def add_late_output(run_id: UUID, path: str, source: Readable, origin: Origin) -> None:
    """For a run that has ended. Its signed evidence names the outputs that it had, so none of those is replaced."""
    new, _ = _receive(run_id, path, source, origin)
    try:
        with transaction.atomic():
            run = lock_run(run_id)
            if run.deleted_at:
                raise Run.DoesNotExist
            while (taken := run.outputs.filter(path=new.path).first()) and taken.sha256 != new.sha256:
                new.path = LATER_FOLDER + new.path
            if taken:
                transaction.on_commit(partial(default_storage.delete, new.key))
            else:
                new.save()
    except Run.DoesNotExist:
        default_storage.delete(new.key)
        raise


@transaction.atomic
def remove_output(run_id: UUID | str, path: str) -> None:
    run = lock_open_run(run_id)
    for output in run.outputs.filter(path=path):
        if _retire(run, output, keep=True):
            # A whole cycle of saving has passed since these went. A small scratch file says nothing of a checkpoint.
            _delete(run.earlier_outputs.filter(removed_at__lt=output.stored_at, size__lte=2 * output.size))
        run.earlier_outputs.filter(path=path).update(removed_at=timezone.now())


@transaction.atomic
def settle_outputs(run_id: UUID | str, status: Status, exit_code: int | None) -> None:
    """Call when the job has ended. Unless it succeeded, an unfinished save is rolled back to the one before."""
    run = lock_open_run(run_id)
    if status != Status.SUCCEEDED and run.kind in _ROLLED_BACK:
        rollback = plan_rollback(run, crashed=exit_code != 0)
        for output in rollback.unfinished:
            path = UNFINISHED_FOLDER + output.path
            while run.outputs.filter(path=path).exists():
                path = UNFINISHED_FOLDER + path
            run.outputs.filter(pk=output.pk).update(path=path)
        for earlier in rollback.restored:
            run.outputs.create(**earlier.version_fields())
            earlier.delete()
    _delete(run.earlier_outputs.all())


def holds_secret(output: Output) -> bool:
    if output.holds_secret is None:
        if not (masker := masker_for(output.run.team_id)).longest:
            return False
        try:
            with default_storage.open(output.key) as stored:
                contents = Contents(stored, masker)
                while contents.read(BLOCK_BYTES):
                    pass
        except FileNotFoundError:
            return False
        output.holds_secret = contents.holds_secret(output.key)
        output.save(update_fields=["holds_secret"])
    return output.holds_secret


def require_readable(member: Membership, output: Output) -> None:
    """A member can give any of the team's secrets to a job, and so learn it. A viewer cannot."""
    if not member.can_launch and holds_secret(output):
        raise Forbidden(f"{output.path} holds one of the team's secrets, so a viewer cannot download it.")


def _receive(run_id: UUID | str, path: str, source: Readable, origin: Origin) -> tuple[Output, Contents]:
    """Puts the bytes in storage. The row is not saved yet."""
    try:
        path = inner_path(path)
    except ValueError as error:
        raise Refused(f"An output's path {error}.", "path") from None
    masker = masker_for(Run.objects.values_list("team_id", flat=True).get(pk=run_id), *origin.secrets)
    contents = Contents(source, masker, Output.objects.filter(run_id=run_id, path=path).first())
    stored = store(f"runs/{run_id}/outputs", path, contents, origin.size, origin.location)
    output = Output(run_id=run_id, written_at=origin.written_at, writing=origin.writing, **stored.model_dump())
    output.holds_secret, output.complete = contents.holds_secret(stored.key), contents.is_complete(path)
    return output, contents


def _retire(run: Run, output: Output, *, keep: bool) -> bool:
    """Returns whether it was kept. A version that may be partial never displaces a whole one."""
    if keep and run.kind in _ROLLED_BACK and output.size and not output.writing and output.complete is not False:
        _delete(run.earlier_outputs.filter(path=output.path))
        EarlierOutput.objects.create(run=run, **output.version_fields())
        output.delete()
        return True
    _delete([output])
    return False


def _delete(versions: Iterable[OutputVersion]) -> None:
    for version in versions:
        transaction.on_commit(partial(default_storage.delete, version.key))
        version.delete()
