"""Evidence that goes missing or changes after it was sealed."""

import json
from datetime import timedelta

import pytest
from django.core.files.storage import default_storage
from django.utils import timezone

from recipes.regrade import regrader
from runs.actions.evidence import check, recheck_due, seal
from runs.models import Evidence, Trace
from tests.evidence.builders import ADAPTER, comparison, exported, files_of, managed_run, paired, reported_run


def stored(run, path=ADAPTER):
    return run.outputs.get(path=path).key


def overwrite(key, content):
    with default_storage.open(key, "wb") as file:
        file.write(content)


HARMS = {
    "an outcome changed": (
        lambda run: run.attempts.filter(phase="baseline").update(outcome="failed"),
        "evidence_mismatch",
        "data/results/baseline.jsonl",
    ),
    "an attempt deleted": (
        lambda run: run.attempts.filter(phase="evaluation").first().delete(),
        "missing_evidence",
        "data/results/evaluation.jsonl",
    ),
    "the adapter changed": (
        lambda run: overwrite(stored(run), b"weights of seed 9"),
        "evidence_mismatch",
        f"data/outputs/{ADAPTER}",
    ),
    "the adapter deleted": (
        lambda run: default_storage.delete(stored(run)),
        "missing_evidence",
        f"data/outputs/{ADAPTER}",
    ),
    "the log deleted": (
        lambda run: default_storage.delete(run.log_chunks.get().key),
        "missing_evidence",
        "data/logs/run.log",
    ),
    "traces deleted": (lambda run: Trace.objects.all().delete(), "missing_evidence", "data/traces/training.jsonl"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_withdraws_the_verdict_everywhere(api, web, owner, verify, harm):
    do_harm, reason, path = HARMS[harm]
    run, client = managed_run(owner, tasks=20, traces="traces" in harm), api(owner)
    link = client.post(f"/api/v1/runs/{run.id}/share/").json()["url"]
    attestation = files_of(exported(client, run))["attestation.json"]
    do_harm(run)

    bundle = exported(client, run)
    claimed = json.loads(files_of(bundle)["data/comparison.json"])
    assert (claimed["verdict"], claimed["reason"], claimed["trust"], claimed["difference"]) == (
        "unavailable",
        reason,
        None,
        None,
    )
    assert path in claimed["detail"]
    assert files_of(bundle)["attestation.json"] == attestation
    assert path in verify(bundle).named
    assert comparison(client, run) == claimed
    assert client.get(f"/api/v1/runs/{run.id}/").json()["verdict"] == "unavailable"
    pages = [web(owner).get(url).text for url in (f"/runs/{run.id}/", f"/runs/{run.id}/comparison/", link)]
    for page in (*pages, files_of(bundle)["data/report.html"].decode()):
        assert path in page
        assert "Improved" not in page


@pytest.mark.parametrize(
    "url", ["/api/v1/runs/{}/comparison/", "/runs/{}/comparison/", "/runs/{}/", "/runs/{}/report/"]
)
def test_the_first_view_after_damage_finds_it(api, web, owner, url):
    run = reported_run(owner, paired(fixed=20))
    run.attempts.filter(task_id="test-0").update(outcome="passed")
    client = api(owner) if "api" in url else web(owner)
    assert "Changed since it was sealed" in client.get(url.format(run.id)).text


def test_restoring_the_file_restores_the_verdict(api, owner):
    run = managed_run(owner, tasks=20)
    before = comparison(api(owner), run)
    overwrite(stored(run), b"junk")
    assert comparison(api(owner), run)["verdict"] == "unavailable"
    overwrite(stored(run), b"weights of seed 0")
    assert comparison(api(owner), run) == before


def test_what_a_view_cannot_afford_is_read_on_request_and_daily(api, owner, viewer, monkeypatch):
    monkeypatch.setattr(check, "QUICK_BYTES", 0)
    monkeypatch.setattr(check, "QUICK_ADAPTER_BYTES", 0)
    asked, due, fresh = (managed_run(owner, tasks=20) for _ in range(3))
    for run in (asked, due, fresh):
        overwrite(stored(run), b"weights of seed 9")
    assert api(viewer).post(f"/api/v1/runs/{asked.id}/evidence/check/").status_code == 403
    assert api(owner).post(f"/api/v1/runs/{asked.id}/evidence/check/").json()["reason"] == "evidence_mismatch"
    Evidence.objects.filter(run=due).update(checked_at=timezone.now() - timedelta(days=2))
    recheck_due(regrader)
    reasons = [comparison(api(owner), run)["reason"] for run in (asked, due, fresh)]
    assert reasons == ["evidence_mismatch", "evidence_mismatch", None]


@pytest.mark.parametrize("path", ["attestation.json", "data/manifest.json"])
def test_damage_to_the_seal_itself(api, owner, path):
    run = managed_run(owner, tasks=20)
    run.documents.filter(path=path).update(content=b"{}")
    assert comparison(api(owner), run)["reason"] == "evidence_mismatch"
    refusal = api(owner).get(f"/api/v1/runs/{run.id}/evidence/")
    assert (refusal.status_code, path in refusal.json()["detail"]) == (409, True)


def test_pruned_logs_and_traces_keep_their_hashes_and_the_verdict(api, owner, verify):
    run = managed_run(owner, tasks=20)
    pruned = dict.fromkeys(["data/logs/run.log", "data/traces/training.jsonl"], "pruned")
    Evidence.objects.filter(run=run).update(omitted=pruned)
    run.log_chunks.all().delete()
    Trace.objects.filter(attempt__phase="training").delete()
    assert comparison(api(owner), run)["verdict"] == "improved"
    verified = verify(exported(api(owner), run))
    assert (verified.status, verified.findings["omitted"]) == (0, pruned)
    assert "pruned" in " ".join(verified.findings["not_checked"])


def test_evidence_is_signed_once_even_if_the_key_and_the_name_change(api, owner, settings):
    run = managed_run(owner, tasks=20)
    before = files_of(exported(api(owner), run))
    settings.SECRET_KEY = "another key, after a rotation"
    assert api(owner).patch(f"/api/v1/runs/{run.id}/", {"name": "Renamed"}).status_code == 200
    seal(run.id, regrader)
    assert files_of(exported(api(owner), run)) == before
