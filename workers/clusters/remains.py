"""What an ended job has left in a cluster's folder that the worker sees. It is kept as a host's unstored files are."""

import shutil
from pathlib import Path

from django.conf import settings

from heldout.capture.log import MEBIBYTE
from runs.actions.outputs import masker_for
from runs.actions.unstored import record_unstored
from runs.models import Run, UnstoredFiles, Worker
from runs.runtimes.clusters.exchange import JobFolder
from workers import unstored


def shelve(run: Run, job: JobFolder, folder: Path) -> None:
    """Call once all is delivered. It can be repeated."""
    if (remains := job.remains()) and remains.kept and job.lead.root.exists():
        reasons = {job.lead.root / path: reason for path, reason in remains.kept}
        files = unstored.describe(job.lead, reasons, masker_for(run.team_id), settings.DISK_MB * MEBIBYTE)
        if not UnstoredFiles.objects.filter(run=run).exists():
            record_unstored(run.id, list(files.values()))
        _shelf(folder).mkdir(mode=0o700, exist_ok=True)
        job.lead.root.rename(_shelf(folder) / str(run.id))
    shutil.rmtree(job.root, ignore_errors=True)


def serve_requests(cluster: Worker, folder: Path) -> None:
    if _shelf(folder).exists():
        unstored.poll(cluster, folder / "runs", _shelf(folder))


def _shelf(folder: Path) -> Path:
    return folder / "unstored"
