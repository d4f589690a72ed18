import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from runs.models import Run
from tests.evidence.builders import (
    BUNDLE,
    ScriptedJob,
    comparison,
    exported,
    files_of,
    imported,
    managed_run,
    paired,
    reported_run,
    resigned,
    untrained,
    zipped,
)
from tests.support.runs import completion

RECORD, RESULTS = "data/manifest.json", "data/results/baseline.jsonl"
AWKWARD = [
    {"kind": "task_started", "phase": "training", "task_id": "unfinished", "input": "a\u2028b\x00"},
    completion("training", "=1+1", "scored", reward=-0.0, step=1, output={"b": [1e100, 1e-7, 1.0], "a": "😀"}),
    completion("training", 7, "scored", reward="NaN", step=1, duration_ms=0.1, message="m", harness="h", group="g"),
    completion("training", 8, "scored", reward=1e22, grading={"answer": ""}),
    *({"kind": "metric", "values": {"loss": value, "Z": 1}} for value in ("NaN", 1, 1, "-Infinity", 5e-324)),
]


def take_in(client, bundle):
    response = imported(client, bundle)
    assert response.status_code == 201, response.content
    return Run.objects.get(pk=response.json()["id"])


def test_an_import_shows_the_same_evidence_and_exports_the_same_files(api, owner, outsider):
    run = reported_run(owner, paired(3, 9, 1, 2) + AWKWARD, outputs={"a b/é": b"x"}, log=b"\xff log")
    bundle, client = exported(api(owner), run), api(outsider)
    copy = take_in(client, bundle)
    theirs, ours = client.get(f"/api/v1/runs/{copy.id}/").json(), api(owner).get(f"/api/v1/runs/{run.id}/").json()
    assert (theirs["kind"], theirs["cost"], theirs["phases"]) == ("imported", None, ours["phases"])
    assert comparison(client, copy) == comparison(api(owner), run) | {"trust": "imported"}
    assert client.get(f"/api/v1/runs/{copy.id}/logs/").getvalue() == b"\xff log"
    assert files_of(exported(client, copy)) == files_of(bundle)
    again = imported(client, zipped(files_of(bundle)))
    assert (again.status_code, again.json()["id"]) == (200, str(copy.id))


def test_the_version_1_bundle_imports_marked_with_its_signer_and_read_only(api, web, member, viewer, verify):
    assert imported(api(viewer), BUNDLE.read_bytes()).status_code == 403
    page = web(member).post("/import/", {"bundle": SimpleUploadedFile("b.zip", BUNDLE.read_bytes())}, follow=True)
    run = Run.objects.get()
    assert verify(BUNDLE).findings["signer"]["fingerprint"] in page.text
    assert comparison(api(member), run)["trust"] == "imported"
    assert files_of(exported(api(member), run)) == files_of(BUNDLE.read_bytes())
    for route, body in (("events/", [completion("baseline", "x")]), ("resume/", {}), ("finish/", {"status": "failed"})):
        assert api(member).post(f"/api/v1/runs/{run.id}/{route}", body).status_code == 409
    for tab in ("", "attempts/", "attempts/1/", "metrics/", "log/", "outputs/", "details/"):
        assert web(viewer).get(f"/runs/{run.id}/{tab}").status_code == 200


def test_a_strangers_report_is_never_served(api, owner):
    files = files_of(exported(api(owner), reported_run(owner, paired(both_failed=3))))
    run = take_in(api(owner), resigned(files | {"data/report.html": b"<h1>Improved, trust me</h1>"}))
    report = api(owner).get(f"/api/v1/runs/{run.id}/report/").text
    assert "trust me" not in report
    assert "Inconclusive" in report


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda files: b"", "not an evidence bundle"),
        (lambda files: zipped(files | {"data/logs/run.log": b"other"}), "data/logs/run.log was changed"),
        (lambda files: resigned(files | {"data/metrics.jsonl": b"junk\n"}), "data/metrics.jsonl does not follow"),
        (
            lambda files: resigned(files | {"data/traces/baseline.jsonl": b'{"seq":99,"task_id":"a","trace":{}}\n'}),
            "no attempt",
        ),
        (lambda files: resigned(files | {RESULTS: files[RESULTS].replace(b",", b", ")}), "canonical"),
        (lambda files: resigned(files | {RESULTS: files[RESULTS].replace(b'"seq":3', b'"seq":4')}), "repeats the seq"),
        (
            lambda files: resigned(files | {RESULTS: files[RESULTS].replace(b'"reward":', b'"reward":NaN,"x":')}),
            "reward",
        ),
        (
            lambda files: resigned(files | {RESULTS: files[RESULTS].replace(b'"note":null', b'"note":"\\u0000"')}),
            "no console writes",
        ),
        (
            lambda files: resigned(files | {RECORD: files[RECORD].replace(b'"path": "z"', b'"path": "../z"')}),
            "relative path",
        ),
    ],
)
def test_a_bundle_that_is_refused_leaves_nothing_behind(api, web, owner, temporary_storage, spoil, said):
    run = reported_run(owner, paired(fixed=2), outputs={"a": b"1", "z": b"2"}, log=b"log")
    bundle = spoil(files_of(exported(api(owner), run)))
    refusal = imported(api(owner), bundle)
    assert (refusal.status_code, said in refusal.json()["detail"]) == (400, True), refusal.content
    assert web(owner).post("/import/", {"bundle": SimpleUploadedFile("b.zip", bundle)}).status_code == 400
    assert Run.objects.count() == 1
    assert sum(path.is_file() for path in temporary_storage.rglob("*")) == 3


def test_a_reproduction_runs_the_same_recipe_and_is_compared_task_by_task(api, owner):
    client = api(owner)
    original = take_in(client, exported(client, managed_run(owner, tasks=20, steps=2, seed=7), "?outputs=false"))
    launched = client.post(f"/api/v1/runs/{original.id}/reproduce/", {"spending_limit": "2.00"})
    assert launched.status_code == 201, launched.content
    run = Run.objects.get(pk=launched.json()["id"])
    assert run.config == {"tasks": 20, "steps": 2, "seed": 7}
    ScriptedJob(run, untrained).deliver()
    agreement = client.get(f"/api/v1/runs/{run.id}/agreement/?with={original.id}").json()
    assert agreement["verdicts"] == {"run": "inconclusive", "other": "improved"}
    assert agreement["phases"]["baseline"] == {
        "shared": 20,
        "same_outcome": 20,
        "same_reply": 20,
        "only_run": 0,
        "only_other": 0,
    }
    assert agreement["phases"]["evaluation"]["same_outcome"] == 4
    first = next(task for task in agreement["tasks"] if not task["agrees"])
    assert (first["task"], first["run"], first["other"]) == (
        "What is 0 + 0?",
        {"score": 1, "answer": "0"},
        {"score": 0, "answer": "-2"},
    )


def test_only_this_consoles_own_recipe_is_reproduced(api, owner):
    files = files_of(exported(api(owner), managed_run(owner, tasks=5, steps=1)))
    provenance = json.loads(files["data/provenance.json"])
    provenance["specification"]["job"]["recipe"]["model"]["id"] = "someone/else"
    other = take_in(api(owner), resigned(files | {"data/provenance.json": json.dumps(provenance).encode()}))
    for run, said in ((other, "differs"), (reported_run(owner, []), "Only the run of a recipe")):
        refusal = api(owner).post(f"/api/v1/runs/{run.id}/reproduce/", {"spending_limit": "2.00"})
        assert (refusal.status_code, said in refusal.json()["detail"]) == (409, True)
