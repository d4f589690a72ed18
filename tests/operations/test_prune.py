from datetime import timedelta

import pytest
from django.core.files.storage import FileSystemStorage, default_storage
from django.urls import reverse
from django.utils import timezone

from recipes.regrade import regrader
from runs.actions.evidence import recheck
from runs.actions.storage import StorageUnavailable, append_log
from runs.models import Run, Trace
from tests.evidence.builders import comparison, exported, files_of, imported, managed_run, reported_run
from tests.support.runs import completion, external_run

BOTH = ("prune", "--logs", 30, "--traces", 30)


def aged(run, days=31, **columns):
    Run.objects.filter(pk=run.pk).update(concluded_at=timezone.now() - timedelta(days=days), **columns)
    return run


def small_run(member):
    return reported_run(member, [completion("baseline", "a", output="A reply.")], log=b"A line.\n")


def pruned(run):
    return Run.objects.get(pk=run.pk).pruned


@pytest.fixture
def old(owner):
    return aged(managed_run(owner, tasks=20))


def test_a_search_says_that_the_transcripts_are_gone(heldout, owner, web):
    search = f"/runs/{aged(small_run(owner)).id}/attempts/?q=reply"
    assert "pruned" not in web(owner).get(search).text
    heldout(*BOTH)
    assert "transcripts were pruned" in web(owner).get(search).text


def test_the_verdict_and_the_signature_outlive_logs_and_traces(heldout, old, api, owner, outsider, verify):
    client, key = api(owner), old.log_chunks.get().key
    before, verdict = files_of(exported(client, old)), comparison(client, old)
    status, printed = heldout(*BOTH, "--dry-run")
    assert (status, f"Would prune the log of run {old.id}: 10 bytes." in printed) == (0, True)
    assert files_of(exported(client, old)) == before

    assert heldout(*BOTH)[0] == 0
    assert (Trace.objects.count(), old.log_chunks.count()) == (0, 0)
    after = comparison(client, old)
    assert "Absent, and so not checked: data/logs/run.log, data/traces/" in after["checks"][0]["detail"]
    assert after == verdict | {"checks": [after["checks"][0], *verdict["checks"][1:]]}
    recheck(Run.objects.get(pk=old.pk), regrader)
    assert comparison(client, old) == after
    bundle = exported(client, old)
    gone = {path for path in before if path.startswith(("data/logs/", "data/traces/"))}
    verified = verify(bundle)
    assert (verified.status, verified.findings["omitted"]) == (0, dict.fromkeys(gone, "pruned"))
    assert verified.findings["comparison"]["checks"][0] == after["checks"][0]
    assert (before.keys() - files_of(bundle).keys(), files_of(bundle)["attestation.json"]) == (
        gone,
        before["attestation.json"],
    )
    assert imported(api(outsider), bundle).json()["pruned"] == ["log", "traces"]
    assert "Pruned the log of 0 runs" in heldout(*BOTH)[1]
    assert owner.team.audit_entries.filter(action="run.prune", actor="(operator)", target=old.id).count() == 2
    # The file goes only once the transaction is committed.
    assert default_storage.exists(key)


def test_whatever_would_have_shown_them_says_that_they_were_pruned(heldout, old, api, web, owner):
    heldout(*BOTH)
    pages = [reverse(name, args=[old.id]) for name in ("run", "run-log", "comparison", "run-model")]
    for page in (*pages, reverse("attempt", args=[old.id, 1])):
        assert "pruned by retention" in web(owner).get(page).text, page
    log, compared = (web(owner).get(page).text for page in pages[1:3])
    for name in ("download-log", "trajectories", "dataset"):
        assert reverse(name, args=[old.id]) not in log + compared, name
    assert "known by hash only were not checked" in compared
    for name in ("api:logs", "api:log-search", "api:dataset", "api:trajectories"):
        refusal = api(owner).get(reverse(name, args=[old.id]), {"q": "Training"})
        assert (refusal.status_code, "pruned by retention" in refusal.json()["detail"]) == (409, True), name
    attempt = api(owner).get(reverse("api:attempt", args=[old.id, 1])).json()
    assert (attempt["has_trace"], attempt["trace"], bool(attempt["grading"])) == (False, None, True)


def test_only_what_was_asked_for_goes_and_only_from_old_sealed_runs(heldout, owner, django_capture_on_commit_callbacks):
    due, live = aged(small_run(owner), tags=["housekeeping"]), external_run(owner)
    spared = [
        aged(small_run(owner), days=29),
        aged(small_run(owner), tags=["keep"]),
        aged(small_run(owner), tags=["paper", "Keep"]),
        aged(reported_run(owner, [])),
        live,
    ]
    append_log(live.id, b"Working.\n")
    key = due.log_chunks.get().key
    assert heldout("prune")[0] == 1
    with django_capture_on_commit_callbacks(execute=True):
        assert heldout("prune", "--logs", 30)[0] == 0
    assert [pruned(run) for run in (due, *spared)] == [["log"], [], [], [], [], []]
    assert (default_storage.exists(key), Trace.objects.count()) == (False, 4)
    heldout("prune", "--logs", 0, "--traces", 0)
    assert [pruned(run) for run in spared] == [["log", "traces"], [], [], [], []]


def test_pruning_never_hides_damage(heldout, owner):
    run = aged(small_run(owner))
    Trace.objects.update(content={"output": "Another reply."})
    status, printed = heldout("prune", "--traces", 30)
    assert (status, f"Kept the traces of run {run.id}" in printed) == (1, True)
    assert (pruned(run), Trace.objects.count()) == ([], 1)


def test_a_check_that_began_before_a_pruning_finds_no_damage(heldout, old):
    checking = Run.objects.select_related("evidence").get(pk=old.pk)
    heldout(*BOTH)
    recheck(checking, regrader)
    stored = Run.objects.get(pk=old.pk).evidence
    assert (stored.damage, stored.comparison["trust"]) == ({}, "verified")


def test_a_storage_that_is_away_is_named_and_nothing_is_pruned(heldout, owner, monkeypatch):
    def away(*_):
        raise StorageUnavailable("connection refused")

    run = aged(small_run(owner))
    monkeypatch.setattr(FileSystemStorage, "open", away)
    status, printed = heldout(*BOTH)
    assert (status, "connection refused" in printed, pruned(run)) == (1, True, [])
