import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from recipes.actions import conclude
from recipes.regrade import regrader
from runs.actions.evidence import recheck, seal, sealing
from runs.actions.ingest import ingest
from runs.evidence.assessment import assess
from runs.models import Document, MetricPoint, Run, Trace
from runs.protocol.manifest import ResultRow, reply_digest
from runs.queries import changes
from runs.queries.results import in_order
from tests.evidence.builders import comparison, exported, managed_run, paired, reported_run
from tests.evidence.test_simulation import RECORD
from tests.support.runs import external_run
from tests.support.waiting import wait_until


def test_the_check_keeps_a_few_hundred_bytes_of_a_held_out_attempt():
    def check(tasks):
        def rows(phase):
            for n in range(0 if phase == "training" else tasks):
                grading = {"task": "x" * 900, "expected": str(n), "answer": "1", "reply_sha256": reply_digest(f"{n}")}
                yield ResultRow(phase=phase, task_id=f"test/{n}", outcome="failed", reward=n / 7, grading=grading)

        assert assess(RECORD, rows, regrader).comparison.pairs == tasks

    check(10)
    tracemalloc.start()
    try:
        check(1000)
        assert tracemalloc.get_traced_memory()[1] / 2000 < 300
    finally:
        tracemalloc.stop()


@pytest.fixture
def large_run(owner, monkeypatch):
    """As its supervisor leaves it."""
    monkeypatch.setattr(conclude, "QUICK_EVENTS", 10)
    monkeypatch.setattr(sealing, "ATTEMPTS_WORTH_ANALYSING", 10)
    run = external_run(owner)
    ingest(run.id, paired(fixed=20))
    Run.objects.filter(pk=run.pk).update(status="succeeded", ingested_at=run.created_at)
    conclude.conclude_if_quick(run.id)
    return run


def test_a_large_run_is_sealed_by_the_reconciler_and_not_by_its_page(api, web, owner, large_run, verify):
    assert b"A large run takes minutes" in web(owner).get(f"/runs/{large_run.id}/comparison/").content
    assert Run.objects.get().concluded_at is None
    conclude.conclude_pending()
    assert Run.objects.get().concluded_at
    assert verify(exported(api(owner), large_run)).status == 0


def test_a_script_that_asks_at_once_gets_a_large_runs_verdict(api, owner, large_run):
    assert comparison(api(owner), large_run)["verdict"] == "improved"


@pytest.mark.parametrize(("most", "verdict"), [(10_000, "improved"), (10, None)])
def test_finish_waits_for_the_sealing_of_all_but_a_huge_run(api, owner, monkeypatch, most, verdict):
    monkeypatch.setattr(conclude, "QUICK_EVENTS", 10)
    monkeypatch.setattr(conclude, "ANSWERED_EVENTS", most)
    run = external_run(owner)
    ingest(run.id, paired(fixed=20))
    answer = api(owner).post(f"/api/v1/runs/{run.id}/finish/", {"status": "succeeded"}, format="json").json()
    assert (answer["status"], answer["verdict"]) == ("succeeded", verdict)
    conclude.conclude_pending()
    assert Run.objects.get().evidence.comparison["verdict"] == "improved"


def test_no_button_waits_for_the_sealing_of_a_large_run(web, owner, monkeypatch):
    monkeypatch.setattr(conclude, "QUICK_EVENTS", 10)
    run = external_run(owner)
    ingest(run.id, paired(fixed=20))
    Run.objects.filter(pk=run.pk).update(status="lost", finished_at=run.created_at)
    for button in ("release", "stop"):
        assert web(owner).post(f"/runs/{run.id}/{button}/").status_code == 302
    assert Run.objects.get().concluded_at is None
    conclude.conclude_pending()
    assert Run.objects.get().concluded_at


@pytest.mark.django_db(transaction=True)
def test_a_run_that_is_being_sealed_is_not_read_by_a_second_process(owner, monkeypatch):
    run, readers, go_on = external_run(owner), [], threading.Event()
    ingest(run.id, paired(fixed=3))
    Run.objects.filter(pk=run.pk).update(status="succeeded", ingested_at=run.created_at)

    def held_up(*arguments):
        readers.append(threading.get_ident())
        assert go_on.wait(120)
        return assess(*arguments)

    def seal_elsewhere():
        try:
            seal(run.id, regrader)
        finally:
            connection.close()

    def one_waits():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
            )
            return cursor.rowcount

    monkeypatch.setattr(sealing, "assess", held_up)
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(seal_elsewhere) for _ in range(2)]
        try:
            wait_until(lambda: one_waits() or len(readers) > 1)
        finally:
            go_on.set()
    assert ([each.result() for each in both], len(readers)) == ([None, None], 1)


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: run.attempts.filter(seq=3).update(message="Another."),
        lambda run: Trace.objects.filter(attempt__run=run, attempt__seq=3).update(content={}),
        lambda run: MetricPoint.objects.filter(series__run=run, seq=1).update(value=9),
        lambda run: run.metric_series.update(name="another"),
    ],
)
def test_a_repeated_view_notices_a_row_that_has_changed(api, owner, harm):
    run, client = managed_run(owner, tasks=5, steps=2), api(owner)
    assert comparison(client, run)["trust"] == "verified"
    harm(run)
    assert comparison(client, run)["reason"] == "evidence_mismatch"


def test_no_batch_after_the_first_sorts_the_rows_that_are_left(owner):
    run, plans = managed_run(owner, tasks=3, steps=2), []

    def explain(execute, sql, parameters, many, context):
        if sql.startswith("SELECT"):
            execute(f"EXPLAIN {sql}", parameters, many, context)
            plans.append(str(context["cursor"].fetchall()))
        return execute(sql, parameters, many, context)

    traced = run.attempts.filter(has_trace=True, trace__isnull=False)
    with connection.execute_wrapper(explain):
        rows = list(in_order(traced, "trace__content", "seq", batch=4))
    assert [row["seq"] for row in rows] == sorted(traced.values_list("seq", flat=True))
    assert {"Sort" in plan for plan in plans[1:]} == {False}
    with connection.cursor() as cursor:
        cursor.execute("SHOW enable_sort")
        assert cursor.fetchone() == ("on",)


def test_kept_changes_are_those_that_pairing_again_gives(api, owner, monkeypatch):
    monkeypatch.setattr(changes, "PAIRS_IN_A_DOCUMENT", 4)
    run = reported_run(owner, paired(both_passed=2, fixed=11, regressed=1))

    def listed():
        queries = ["", "cursor=3&limit=6", "cursor=10", "cursor=40", "kind=regressed"]
        return [api(owner).get(f"/api/v1/runs/{run.id}/comparison/changes/?{query}").json() for query in queries]

    kept, current = listed(), run.documents.filter(path__startswith=Document.CURRENT)
    assert [len(page["results"]) for page in kept] == [11, 6, 1, 0, 1]
    count = current.count()
    current.exclude(path=Document.CURRENT_REPORT).delete()
    assert listed() == kept
    recheck(run, regrader)
    assert (current.count(), listed()) == (count, kept)
