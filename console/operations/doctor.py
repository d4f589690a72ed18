"""The checks of `heldout doctor`. They start nothing and repair nothing. Import it once Django is loaded."""

import json
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Literal
from urllib.parse import urlsplit
from uuid import uuid4

from django.conf import settings
from django.core import checks
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection
from django.db.models import QuerySet

from console.services.access import CONNECTION_FILE
from console.services.database import connect, is_migrated
from console.services.folder import FILESYSTEM_BROKER, Addresses, DataFolder, ServiceError
from console.services.postgres import Postgres
from console.services.servers import check_broker
from console.services.storage import require_newest_files, require_own_storage
from recipes.runtime import REQUIRED_LIBRARIES, library_versions
from runs.evidence.bundle.attestation import fingerprint
from runs.models import Evidence, Run
from runs.protocol.vocabulary import RunKind, Runtime, Status
from runs.queries.sealed import signing_key
from runs.queries.workers import online_workers
from runs.runtimes.bubblewrap import bwrap
from runs.runtimes.environment import find_gpus
from runs.runtimes.processes import pid_namespace
from runs.runtimes.registry import available_runtimes
from teams.keys import decrypt
from teams.models import Secret
from teams.refusals import Conflict

LOW_DISK_GIB = 5
ASK_TORCH = "from training.hardware import gpu_fault; print(gpu_fault())"

BUSY_SHARE = 0.8
NAMED_RUNS = 5
_SERVER = """
    SELECT split_part(current_setting('server_version'), ' ', 1),
           current_setting('max_connections')::int, sum(numbackends)
    FROM pg_stat_database
"""


class _CheckWarning(Exception):
    """Worth the operator's attention, though the console works."""


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["passed", "warning", "failed", "skipped"]
    detail: str


def findings_of(folder: DataFolder) -> Iterator[Finding]:
    yield _run("data folder", partial(_check_data_folder, folder))
    yield (database := _run("database", partial(_check_database, folder)))
    for name, check in (
        ("storage", _check_storage),
        ("secret key", _check_secret_key),
        ("workers", _check_workers),
        ("lost runs", _check_lost_runs),
        ("evidence", _check_evidence),
    ):
        yield Finding(name, "skipped", "It needs the database.") if database.result == "failed" else _run(name, check)
    yield _run("broker", _check_broker)
    yield _run("web server", partial(_check_web_server, folder))
    yield _run("address", _check_public_address)
    yield _run("runtimes", _check_runtimes)
    yield _run("training", _check_training)


def _run(name: str, check: Callable[[], str]) -> Finding:
    """A check returns what it found, or raises. No failure may keep the other checks from running."""
    try:
        return Finding(name, "passed", check())
    except _CheckWarning as warning:
        return Finding(name, "warning", str(warning))
    except ServiceError as error:
        return Finding(name, "failed", str(error))
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}".partition("\n")[0])


def _check_data_folder(folder: DataFolder) -> str:
    if not folder.path.exists():
        raise _CheckWarning(f"{folder.path} does not exist yet; the first start on this host makes it.")
    free = shutil.disk_usage(folder.path).free / 2**30
    key = folder.path / "secret_key"
    if key.exists() and folder.path.stat().st_mode & stat.S_IXOTH and key.stat().st_mode & stat.S_IROTH:
        raise ServiceError(f"Every user of this machine can read {key}; run `chmod 600` on it.")
    if free < LOW_DISK_GIB:
        raise _CheckWarning(f"Only {free:.1f} GiB are free in {folder.path}.")
    return f"{free:.0f} GiB are free in {folder.path}."


def _check_broker() -> str:
    if settings.CELERY_BROKER_URL == FILESYSTEM_BROKER:
        return "Wake-ups go through files, which only workers on this host can see."
    check_broker()
    return "Redis answers."


def _check_web_server(folder: DataFolder) -> str:
    if not (recorded := folder.read(CONNECTION_FILE)):
        return "None has been started on this data folder."
    url = json.loads(recorded)["url"]
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as server:
            server.request("GET", "/readyz")
            status = server.getresponse().status
    except (OSError, HTTPException):
        raise ServiceError(f"Nothing answers at {url}; start it with `heldout up`.") from None
    if status != 200:
        raise ServiceError(f"{url}/readyz answers {status}; see {folder.log('web')}.")
    return f"It is ready at {url}."


def _check_public_address() -> str:
    public = urlsplit(settings.PUBLIC_URL)
    if public.scheme == "https":
        found = checks.run_checks(tags=[checks.Tags.security], include_deployment_checks=True)
        if issues := [f"{issue.id}: {issue.msg}" for issue in found if not issue.is_silenced()]:
            raise _CheckWarning(" ".join(issues))
    elif public.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise _CheckWarning(
            f"{settings.PUBLIC_URL} carries passwords and tokens unencrypted; put a TLS proxy in front."
        )
    return f"Links begin with {settings.PUBLIC_URL}."


def _check_runtimes() -> str:
    offered = available_runtimes()
    if offered == [Runtime.PROCESS]:
        remedy = "install bubblewrap"
        if bwrap():
            remedy = "bubblewrap cannot make namespaces here, as in most containers, so use a host that allows them"
        raise _CheckWarning(f"A worker here has no sandbox for members' code; {remedy}, or set DOCKER_HOST.")
    if not pid_namespace():
        raise _CheckWarning(
            "`unshare` cannot make a PID namespace here, so a job's daemons could outlive a killed worker."
        )
    return f"A worker here offers {', '.join(offered)}."


def _check_training() -> str:
    versions = library_versions()
    if missing := [name for name in REQUIRED_LIBRARIES if name not in versions]:
        raise _CheckWarning(
            f"A worker here cannot run recipes without {', '.join(missing)}; install the `train` extra."
        )
    gpus = find_gpus()
    if gpus and (fault := _gpu_fault()):
        raise ServiceError(f"Recipes would fail here. {fault}")
    return f"torch {versions['torch']}, on {', '.join(gpu['name'] for gpu in gpus) or 'the CPU'}."


def _gpu_fault() -> str:
    """In a process of its own, as a job would find it: a bad driver can crash whatever loads it."""
    asked = subprocess.run([sys.executable, "-P", "-c", ASK_TORCH], capture_output=True, text=True, timeout=300)
    if asked.returncode:
        return f"Loading torch ended with status {asked.returncode}. {asked.stderr.strip().rpartition(os.linesep)[2]}"
    return asked.stdout.strip()


def _check_database(folder: DataFolder) -> str:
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
        raise _CheckWarning(f"{found} Raise max_connections.")
    return found


def _check_storage() -> str:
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


def _check_secret_key() -> str:
    if secret := Secret.objects.order_by("pk").last():
        try:
            decrypt(secret.ciphertext, "A team's secret")
        except Conflict as refusal:
            raise ServiceError(refusal.message) from None
    own = fingerprint(signing_key().public_key())
    signers = Evidence.objects.exclude(run__kind=RunKind.IMPORTED).values_list("signer", flat=True)
    if signers.order_by("run__created_at").last() not in (None, own):
        raise _CheckWarning(
            "The latest run's evidence was signed with another key; is HELDOUT_SECRET_KEY the same everywhere?"
        )
    return f"It signs evidence as {own}."


def _check_workers() -> str:
    taking = online_workers().filter(draining=False).count()
    if not taking:
        raise _CheckWarning(
            "No worker is taking runs; start one with `heldout worker`, or reopen one that is draining."
        )
    return f"{taking} taking runs."


def _check_lost_runs() -> str:
    if named := _named(Run.objects.filter(status=Status.LOST, released_at=None, worker__isnull=False)):
        raise _CheckWarning(
            f"These hold slots and money until their workers return, or an owner releases them: {named}."
        )
    return "None holds a slot."


def _check_evidence() -> str:
    if named := _named(Run.objects.filter(evidence__isnull=False).exclude(evidence__damage={})):
        raise ServiceError(f"The evidence of these runs is not as it was sealed: {named}.")
    return "None was damaged at its last check."


def _named(runs: QuerySet[Run]) -> str:
    named = ", ".join(str(run_id) for run_id in runs.order_by("-created_at").values_list("id", flat=True)[:NAMED_RUNS])
    more = runs.count() - NAMED_RUNS
    return f"{named} and {more} more" if more > 0 else named
