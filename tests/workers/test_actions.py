"""Claims, charges and delivery, in states that are awkward to reach with real processes."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.db import DataError, ProgrammingError, connection

from runs.actions.ingest import ingest_locked
from runs.actions.workers import claim_run, record_exit, renew
from runs.models import Run
from runs.runtimes.folder import Ending, RunFolder
from runs.runtimes.registry import end_orphaned_job
from tests.support.runs import COMMAND, completion, make_worker, queued_run
from workers.host import Host, assignment_of
from workers.supervisor.spools import Spools


@pytest.fixture
def run(member):
    worker = make_worker()
    queued_run(member)
    return claim_run(worker)


@pytest.fixture
def folder(run, tmp_path):
    folder = RunFolder(tmp_path / str(run.id))
    os.close(folder.create(assignment_of(run, run.worker, claimed_at=0)))
    return folder


@pytest.mark.django_db(transaction=True)
def test_racing_workers_claim_each_run_once_and_keep_to_their_slots(member):
    workers = [make_worker(name=name, slots=2) for name in "abc"]
    runs = [queued_run(member) for _ in range(8)]
    together = threading.Barrier(9)

    def claim(worker):
        together.wait()
        try:
            return claim_run(worker)
        finally:
            connection.close()

    with ThreadPoolExecutor(9) as pool:
        claimed = [run.id for run in pool.map(claim, workers * 3) if run]
    assert sorted(claimed) == sorted(run.id for run in runs[:6])
    assert [worker.runs.count() for worker in workers] == [2, 2, 2]


def test_a_run_that_does_not_fit_or_must_wait_holds_up_no_other(member):
    worker = make_worker(slots=9)
    needs_gpu, waits, fits = queued_run(member, gpus=1), queued_run(member), queued_run(member)
    Run.objects.filter(pk=waits.pk).update(waits_for=needs_gpu)
    assert [claim_run(worker), claim_run(worker)] == [fits, None]


def test_a_run_over_the_new_year_is_charged_to_both_months(run):
    started = datetime(2030, 12, 31, 23, 59, 0, 500, UTC)
    Run.objects.filter(pk=run.pk).update(started_at=started, price_per_hour=Decimal("0.07"))
    cost = renew(run.id, 100).cost
    charges = list(run.charges.order_by("month"))
    assert [(charge.month, charge.seconds) for charge in charges] == [
        (date(2030, 12, 1), Decimal("59.999")),
        (date(2031, 1, 1), Decimal("40.001")),
    ]
    assert sum(charge.amount for charge in charges) == cost == Decimal("0.001944")
    record_exit(run.id, Ending(seconds=59))
    assert renew(run.id, 200).cost == run.charges.get().amount == Decimal("0.001147")


def test_a_time_limit_too_short_for_the_grace_period_is_refused(api, member):
    response = api(member).post("/api/v1/runs/", COMMAND | {"time_limit": 32})
    assert response.status_code == 400
    assert "Allow at least 33" in response.json()["detail"]


def test_only_a_lost_run_can_be_released(api, owner, run):
    assert api(owner).post(f"/api/v1/runs/{run.id}/release/").status_code == 409


def test_a_claim_that_left_no_folder_ends_as_lost_and_frees_its_slot(run, tmp_path):
    Host(run.worker, tmp_path).end_folderless_runs()
    run.refresh_from_db()
    assert (run.status, run.cost, bool(run.released_at), bool(run.ingested_at)) == ("lost", 0, True, True)


def test_after_a_power_cut_the_bill_ends_at_the_last_sign_of_life(folder):
    folder.mark_alive(12.5)
    end_orphaned_job(folder, own=False)
    assert (folder.ending().seconds, "host restarts" in folder.ending().lost) == (12.5, True)


def test_a_batch_whose_commit_was_never_acknowledged_counts_once(run, folder):
    first, unaware = Spools(run.id, folder), Spools(run.id, folder)
    unaware.deliver()
    for number in range(2):
        folder.log.append(b"text ")
        folder.events.append(json.dumps({"kind": "metric", "values": {"loss": number}}).encode() + b"\n")
        (unaware if number else first).deliver()
    run.refresh_from_db()
    assert (run.log_size, run.events_accepted, run.events_duplicate) == (10, 2, 0)


def test_output_goes_at_once_after_a_quiet_spell_and_then_in_batches(run, folder, monkeypatch):
    spools, stored = Spools(run.id, folder), []
    for now in (100, 100.25, 100.5, 102):
        monkeypatch.setattr("workers.supervisor.spools.time", SimpleNamespace(monotonic=lambda now=now: now))
        folder.log.append(b"x")
        folder.events.append(json.dumps(completion("baseline", str(now))).encode() + b"\n")
        spools.follow()
        stored.append(Run.objects.values_list("events_accepted", "log_size").get(pk=run.pk))
    assert stored == [(1, 1), (1, 1), (3, 1), (4, 4)]


def test_events_wait_for_a_migration_that_the_new_code_needs(run, folder):
    folder.events.append(json.dumps({"kind": "metric", "values": {"loss": 1}}).encode() + b"\n")
    spools = Spools(run.id, folder)
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE runs_metricseries RENAME ids_by_step TO missing")
        with pytest.raises(ProgrammingError):
            spools.deliver()
        cursor.execute("ALTER TABLE runs_metricseries RENAME missing TO ids_by_step")
    spools.deliver()
    run.refresh_from_db()
    assert (run.events_accepted, run.events_rejected) == (1, 0)


def test_an_event_that_the_database_refuses_costs_only_itself(run, folder, monkeypatch):
    def ingest(run, lines, also_save, real=ingest_locked):
        if any(isinstance(line, bytes) and b'"3"' in line for line in lines):
            raise DataError
        real(run, lines, also_save)

    monkeypatch.setattr("runs.actions.workers.ingest_locked", ingest)
    folder.events.append(b"\n".join(json.dumps(completion("baseline", str(task))).encode() for task in range(7)))
    Spools(run.id, folder).deliver(last=True)
    run.refresh_from_db()
    assert (run.events_accepted, run.events_rejected) == (6, 1)
