"""Takes a Harbor job folder in as an external run that has ended. Its results are self-reported."""

import hashlib
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.db import transaction

from environments.harbor.jobs import WANTED, Job, NotAJob
from environments.queries.trajectories import VERSIONS
from recipes.actions.launch import launch
from runs.actions.external.finish import Finish, finish
from runs.actions.ingest import ingest
from runs.actions.masking import masker_for
from runs.actions.storage import BLOCK_BYTES, Readable
from runs.models import Run
from runs.protocol.digests import canonical_json, digest_of
from runs.protocol.fields import Label
from runs.protocol.text import storable
from runs.protocol.vocabulary import Phase
from runs.queries.between import SANDBOX_CONFIG
from runs.runtimes.archives import unpack
from runs.runtimes.messages import JobError
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Refused
from teams.validation import Body, validated

MAX_JOB_MIB = 8 * 1024
_BATCH = 50


class JobImport(Body):
    name: Label | None = None
    phase: Phase = Phase.BASELINE


def import_job(member: Membership, source: Readable, options: object) -> tuple[Run, bool]:
    """Returns the run and whether it is new: the same archive, sent again, gives the run that it gave before."""
    require_role(member, Role.MEMBER)
    asked = validated(JobImport, options)
    with TemporaryDirectory() as scratch:
        archive, root = Path(scratch, "archive"), Path(scratch, "job")
        with archive.open("w+b") as file:
            file.writelines(iter(lambda: source.read(BLOCK_BYTES), b""))
            file.seek(0)
            key = "harbor:" + digest_of([hashlib.file_digest(file, "sha256").hexdigest(), asked.model_dump()])
        if earlier := member.team.runs.filter(idempotency_key=key).first():
            return earlier, False
        try:
            unpack(archive, root, MAX_JOB_MIB, "job", only=WANTED)
            return _import(member, Job(root, asked.phase), asked, key), True
        except (JobError, NotAJob) as error:
            raise Refused(f"This cannot be imported as a Harbor job. {error}", "job") from None


@transaction.atomic
def _import(member: Membership, job: Job, asked: JobImport, key: str) -> Run:
    run, masker = launch(member, _launch_body(job, asked), key), masker_for(member.team_id)
    if run.ingested_at is None:
        events = (masker.event(canonical_json(storable(event))) for event in job.events())
        for batch in iter(lambda: list(islice(events, _BATCH)), []):
            ingest(run.id, batch)
        finish(member, run, Finish(status="succeeded"), "")
    return run


def _launch_body(job: Job, asked: JobImport) -> dict[str, Any]:
    return {
        "external": True,
        "name": asked.name or f"Harbor job {job.name}"[:200],
        "tags": ["harbor"],
        "model_label": ", ".join(job.models)[:200].strip() or None,
        "environment_label": ", ".join(job.datasets)[:200].strip() or None,
        "config": {SANDBOX_CONFIG: job.limits(), VERSIONS: job.agents},
    }
