"""Checks of the database, and of what it says."""

from uuid import uuid4

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection
from django.db.models import QuerySet

from console.operations.doctor.findings import Concern
from console.services.addresses import Addresses
from console.services.database import connect, is_migrated
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from console.services.postgres import Postgres
from console.services.storage import require_newest_files, require_own_storage
from runs.evidence.bundle.attestation import fingerprint
from runs.models import Evidence, Run
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.sealed import signing_key
from runs.queries.workers import online_workers
from teams.encryption import decrypt
from teams.models import Secret
from teams.refusals import Conflict

BUSY_SHARE = 0.8
NAMED_RUNS = 5
_SERVER = """
    SELECT split_part(current_setting('server_version'), ' ', 1),
           current_setting('max_connections')::int, sum(numbackends)
    FROM pg_stat_database
"""


def database(folder: DataFolder) -> str:
    if not (Addresses.of(folder).database_url or Postgres(folder).is_ready()):
        raise ServiceError("The embedded Postgres is not running; start the console with `heldout up`.")
    connect()
    if not is_migrated():
        raise ServiceError("It lacks migrations that this version needs; starting the console applies them.")
    with connection.cursor() as cursor:
        cursor.execute(_SERVER)
        version, most, used = cursor.fetchone()
    found = f"Postgres {version}, with {used} of {most} connections in use."
    if used > BUSY_SHARE * most:
        raise Concern(f"{found} Raise max_connections.")
    return found


def storage() -> str:
    require_own_storage()
    # A console that is started on an empty mount point marks it.
    require_newest_files()
    key = default_storage.save(f"doctor-{uuid4().hex}", ContentFile(b"written"))
    try:
        with default_storage.open(key) as stored:
            if stored.read() != b"written":
                raise ServiceError("A file came back changed.")
    finally:
        default_storage.delete(key)
    return "A file was written, read and deleted."


def secret_key() -> str:
    if secret := Secret.objects.order_by("pk").last():
        try:
            decrypt(secret.ciphertext, "A team's secret")
        except Conflict as refusal:
            raise ServiceError(refusal.message) from None
    own = fingerprint(signing_key().public_key())
    signers = Evidence.objects.exclude(run__kind=RunKind.IMPORTED).values_list("signer", flat=True)
    if signers.order_by("run__created_at").last() not in (None, own):
        raise Concern(
            "The latest run's evidence was signed with another key; is HELDOUT_SECRET_KEY the same everywhere?"
        )
    return f"It signs evidence as {own}."


def workers() -> str:
    taking = online_workers().filter(draining=False).count()
    if not taking:
        raise Concern("No worker is taking runs; start one with `heldout worker`, or reopen one that is draining.")
    return f"{taking} taking runs."


def lost_runs() -> str:
    if named := _named(Run.objects.filter(status=Status.LOST, released_at=None, worker__isnull=False)):
        raise Concern(f"These hold slots and money until their workers return, or an owner releases them: {named}.")
    return "None holds a slot."


def evidence() -> str:
    if named := _named(Run.objects.filter(evidence__isnull=False).exclude(evidence__damage={})):
        raise ServiceError(f"The evidence of these runs is not as it was sealed: {named}.")
    return "None was damaged at its last check."


def _named(runs: QuerySet[Run]) -> str:
    named = ", ".join(str(run_id) for run_id in runs.order_by("-created_at").values_list("id", flat=True)[:NAMED_RUNS])
    more = runs.count() - NAMED_RUNS
    return f"{named} and {more} more" if more > 0 else named
