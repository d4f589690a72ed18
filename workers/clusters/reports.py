"""The console's side of what a cluster job asks and reports. The web server calls it, or a worker on a job's behalf."""

import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Sum
from django.utils import timezone
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from heldout.capture.log import MEBIBYTE
from runs.actions.clusters import MAX_REASON_CHARACTERS, keep_alive
from runs.actions.external import Piece, append_capped_log, require_room_for_output, unseen_part
from runs.actions.ingest import ingest, lock_open_run
from runs.actions.outputs import Origin, remove_output, store_output
from runs.actions.workers import lease_end, record_provenance
from runs.models import ClusterJob, Output, Run, Worker
from runs.protocol.spec import CLUSTER_MARGIN_SECONDS, KILL_MARGIN_SECONDS
from runs.protocol.text import storable
from runs.protocol.vocabulary import RunKind, Status, StopReason
from runs.queries.clusters import allocation_limit
from runs.runtimes.clusters.exchange import Briefing
from runs.runtimes.folder import Assignment, Ending
from teams.actions.secrets import reveal
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body, validated
from workers.clusters.software import SOFTWARE_LABEL
from workers.host import cache_folder, open_hosts, shares_models
from workers.node.console import Upload
from workers.outages import OUTAGES
from workers.staging import may_read
from workers.storage import read_stored
from workers.supervisor.spools import store_leading

OPERATIONS = ("briefing", "orders", "provenance", "log", "events", "outputs", "store_output", "remove_output", "finish")


class JobQuery(Body):
    job_id: str = ""
    stopping: StopReason | None = None
    spool: Annotated[str, Field(pattern=r"^node-\d{1,6}/(log|events)$")] = "node-0/log"
    offset: Annotated[int, Field(ge=0, le=2**62)] = 0
    path: Annotated[str, Field(pattern=r"^[^\x00]*$")] = ""
    written_at: AwareDatetime = datetime.fromtimestamp(0, UTC)
    writing: bool = False


class _ReportedEnding(Ending):
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    exit_code: Annotated[int, Field(gt=-(2**31), lt=2**31)] | None = None


class Reports:
    """A `workers.node.console.Console`. A job can say nothing here that changes its bill or its limits."""

    def __init__(self, job: ClusterJob) -> None:
        self._job = job
        self._run_id = job.run_id

    def call(self, operation: str, body: bytes | Upload = b"", **query: Any) -> Any:
        try:
            return getattr(self, f"_{operation}")(body, validated(JobQuery, query))
        except OUTAGES:
            connection.close()
            raise

    def download(self, key: str, consume: Callable[[Iterator[bytes]], None]) -> None:
        read_stored(self.own_key(key), consume)

    def own_key(self, key: str) -> str:
        if not may_read(self._run().specification, key):
            raise Refused("The run has no such file.", "key")
        return key

    def _run(self) -> Run:
        return Run.objects.select_related("team", "worker", "cluster_job").get(pk=self._run_id)

    def _briefing(self, _: bytes, query: JobQuery) -> dict[str, Any] | None:
        """None until the worker has seen the allocation."""
        run = self._run()
        job, cluster = run.cluster_job, run.worker
        if job.delivered or run.ingested_at or job.job_id not in (None, query.job_id):
            raise Conflict("This run is not, or is no longer, this job's to execute.")
        if not (run.started_at and cluster):
            return None
        assignment, software = _assignment_of(run, cluster), cluster.labels.get(SOFTWARE_LABEL, "{}")
        briefing = Briefing(
            job_id=query.job_id,
            allocated_at=run.started_at.timestamp(),
            assignment=assignment,
            secrets={},
            software=json.loads(software) if run.kind == RunKind.MANAGED else None,
        )
        try:
            briefing.secrets = reveal(run.team, assignment.spec.secrets)
        except Refused as refusal:
            briefing.failure = refusal.message
        return briefing.model_dump(mode="json")

    def _orders(self, _: bytes, query: JobQuery) -> dict[str, Any]:
        # Most requests are these, and while the worker renews the lease they need no lock and no write.
        renewed = Run.objects.filter(pk=self._run_id, lease_expires_at__gt=lease_end(-settings.LEASE_SECONDS / 2))
        if not query.stopping and renewed.filter(status=Status.RUNNING, stop_requested=None).exists():
            return {"stop": None}
        run = keep_alive(self._job, query.stopping)
        return {"stop": StopReason.USER if run.stop_requested == StopReason.USER else None}

    def _provenance(self, body: bytes, _: JobQuery) -> None:
        job = ClusterJob.objects.get(pk=self._run_id)
        found = _parsed(_Provenance, body).model_dump()
        record_provenance(self._run_id, found | {"cluster_job": job.job_id, "nodes": job.nodes})

    @transaction.atomic
    def _log(self, body: bytes, query: JobQuery) -> dict[str, Any]:
        run, piece = lock_open_run(self._run_id), Piece(body, "", query.spool, query.offset)
        with unseen_part(run, piece) as fresh:
            append_capped_log(run, fresh or b"")
        return {"position": piece.position}

    @transaction.atomic
    def _events(self, body: bytes, query: JobQuery) -> dict[str, Any]:
        run, piece = lock_open_run(self._run_id), Piece(body, "", query.spool, query.offset)
        with unseen_part(run, piece) as fresh:
            lines = fresh.removesuffix(b"\n").split(b"\n") if fresh else []
            while lines:
                del lines[: store_leading(self._run_id, lines, lambda items, _: ingest(self._run_id, items))]
        return {"position": piece.position}

    def _outputs(self, *_: object) -> dict[str, Any]:
        return {"paths": list(Output.objects.filter(run_id=self._run_id).values_list("path", flat=True))}

    def _store_output(self, body: Upload, query: JobQuery) -> None:
        run = self._run()
        require_room_for_output(run, query.path)
        others = run.outputs.exclude(path=query.path).aggregate(size=Sum("size", default=0))["size"]
        # Twice, because a new checkpoint is stored before the one that it replaces is removed.
        if others + body.size > 2 * (quota := _disk_mb(run)) * MEBIBYTE:
            raise TooLarge(f"Outputs must fit in the disk quota of {quota:,} MiB.", "path")
        origin = Origin(body.size, min(query.written_at, timezone.now()), query.writing)
        store_output(self._run_id, query.path, body, origin)

    def _remove_output(self, _: bytes, query: JobQuery) -> None:
        remove_output(self._run_id, query.path)

    def _finish(self, body: bytes, _: JobQuery) -> None:
        """With no body, the job never began. The run ends once the scheduler has its nodes back."""
        ending = _parsed(_ReportedEnding, body).model_dump(mode="json") if body else None
        if ending:
            ending |= {cause: text[:MAX_REASON_CHARACTERS] for cause in ("failure", "lost") if (text := ending[cause])}
        ClusterJob.objects.filter(pk=self._run_id, delivered=False).update(delivered=True, ending=storable(ending))


class _Provenance(BaseModel, extra="allow"):
    pass


def _parsed(model: type[BaseModel], body: bytes) -> BaseModel:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise Refused(f"The body is not what this operation takes: {error.errors()[0]['msg']}.") from None


def run_folder(folder: Path, run: Run) -> Path:
    return folder / "runs" / str(run.id)


def _disk_mb(run: Run) -> int:
    return int(min(run.specification.disk_mb or settings.DISK_MB, settings.DISK_MB))


def _assignment_of(run: Run, cluster: Worker) -> Assignment:
    """Each node fills in its own clock and GPUs."""
    spec, definition, deadline = run.specification, cluster.definition, allocation_limit(run)
    deadline.seconds -= KILL_MARGIN_SECONDS + CLUSTER_MARGIN_SECONDS
    return Assignment(
        run_id=run.id,
        spec=spec,
        claimed_at=0,
        worker=cluster.name,
        deadline=deadline,
        gpu_ids=[],
        threads=definition.cpus_per_gpu * max(spec.gpus, 1),
        folders={item.name: definition.input_folders[item.folder] for item in spec.inputs if item.folder},
        cache=cache_folder(definition.folder, run, isolated=definition.isolates_jobs),
        private=definition.folder,
        # An isolated job has no home that outlives it, and keeps its models in its team's cache.
        shares_models=shares_models(run) and not definition.isolates_jobs,
        log_limit_mb=settings.LOG_LIMIT_MB,
        disk_mb=_disk_mb(run),
        docker_network="",
        open_hosts=open_hosts(),
        closed_hosts=[],
    )
