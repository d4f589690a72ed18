from django.db import transaction
from django.utils import timezone

from runs.actions.lease import lease_end
from runs.actions.status import change_status
from runs.models import Run, Worker
from runs.protocol.vocabulary import Status
from runs.queries.workers import free_gpu_ids, misfit, queue
from runs.runtimes.messages import START_SECONDS


@transaction.atomic
def claim_run(worker: Worker) -> Run | None:
    """The oldest queued run that fits now. Nothing ever returns to the queue, so a run is claimed at most once."""
    # The lock makes counting the free slots and GPUs, and taking them, one step.
    worker = Worker.objects.select_for_update(no_key=True).get(pk=worker.pk)
    if worker.draining or worker.runs.filter(released_at=None).count() >= worker.slots:
        return None
    free = free_gpu_ids(worker)
    for candidate in queue():
        if misfit(candidate, worker):
            continue
        if candidate.specification.gpus > len(free):
            # The free GPUs are kept for it, or a stream of smaller runs could overtake it for ever.
            free = []
            continue
        unclaimed = Run.objects.filter(pk=candidate.pk, status=Status.QUEUED)
        if run := unclaimed.select_for_update(skip_locked=True, no_key=True).first():
            return _take(run, worker, free[: run.specification.gpus])
    return None


def _take(run: Run, worker: Worker, gpu_ids: list[str]) -> Run:
    change_status(
        run.id,
        expect=[Status.QUEUED],
        to=Status.RUNNING,
        worker=worker,
        gpu_ids=gpu_ids,
        price_per_hour=worker.price_for(len(gpu_ids)),
        started_at=timezone.now(),
        lease_expires_at=lease_end(extra_seconds=START_SECONDS),
    )
    return Run.objects.select_related("team").get(pk=run.pk)
