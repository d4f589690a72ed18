"""Turns a claimed run and this host's settings into what a keeper needs."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from django.conf import settings

from runs.models import Run, Worker
from runs.protocol.billing import KILL_MARGIN_SECONDS, seconds_bought
from runs.protocol.vocabulary import RunKind, Runtime, StopReason
from runs.runtimes.messages import Assignment, Deadline

POSTGRES_PORT = 5432
REDIS_PORT = 6379
MODEL_HUB = "https://huggingface.co"
PACKAGE_INDEX = ("https://pypi.org", "https://files.pythonhosted.org")


def deadline_of(run: Run) -> Deadline | None:
    price, limit = run.price_per_hour, run.spending_limit
    limits = {
        StopReason.SPENDING_LIMIT: seconds_bought(limit, price) if limit and price else None,
        StopReason.TIME_LIMIT: run.time_limit,
    }
    deadlines = [Deadline(seconds=end - KILL_MARGIN_SECONDS, reason=why) for why, end in limits.items() if end]
    return min(deadlines, key=lambda deadline: deadline.seconds, default=None)


def assignment_of(run: Run, worker: Worker, claimed_at: float) -> Assignment:
    spec = run.specification
    # A cache can hold code, such as compiled kernels, and a job can write to it. So each team has its own, and what
    # its sandboxes write is never loaded outside one.
    cache = settings.DATA_DIR / "caches" / f"{run.team_id}{'-process' * (spec.runtime == Runtime.PROCESS)}"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Assignment(
        run_id=run.id,
        spec=spec,
        claimed_at=claimed_at,
        worker=worker.name,
        deadline=deadline_of(run),
        gpu_ids=run.gpu_ids,
        threads=max(1, _cores() * worker.slots_for(len(run.gpu_ids)) // worker.slots),
        folders={item.name: Path(settings.INPUT_FOLDERS[item.folder]) for item in spec.inputs if item.folder},
        cache=cache,
        private=settings.DATA_DIR,
        shares_models=run.kind == RunKind.MANAGED or (spec.runtime == Runtime.PROCESS and run.team.is_operator),
        log_limit_mb=settings.LOG_LIMIT_MB,
        disk_mb=min(spec.disk_mb or settings.DISK_MB, settings.DISK_MB),
        docker_network=settings.DOCKER_NETWORK,
        open_hosts=[*settings.SANDBOX_HOSTS, *_mirrors()],
        closed_hosts=_stores(),
    )


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def _mirrors() -> list[str]:
    """A script needs its models and packages, also where the operator's network serves them from a private address."""
    places = map(urlsplit, (os.environ.get("HF_ENDPOINT") or MODEL_HUB, *PACKAGE_INDEX))
    return [f"{place.hostname}:{place.port or (443 if place.scheme == 'https' else 80)}" for place in places]


def _stores() -> list[str]:
    database, broker = settings.DATABASES["default"], urlsplit(settings.CELERY_BROKER_URL)
    places = [(database["HOST"], database["PORT"] or POSTGRES_PORT), (broker.hostname, broker.port or REDIS_PORT)]
    return [
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in places if host and "/" not in host
    ]
