"""What a report, a bundle and an import say to those who did not make the run."""

import csv
import io
import json

import pytest
from django.test import Client

from heldout.cli.following import describe
from heldout.protocol import without_arguments
from runs.actions.ingest import ingest
from tests.evidence.builders import exported, files_of, imported, managed_run, paired, reported_run
from tests.pages.reading import address, text_of
from tests.support.runs import completion, finish, queued_run, start

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (["/home/me/bin/python", "-u", "jobs/train.py", "--key", SECRET, "other.py"], ["python", "train.py"]),
        (["sh", "-c", f"KEY={SECRET} python train.py"], ["sh"]),
        ([f"KEY={SECRET}", "python", "train.py", f"--config={SECRET}.py"], ["train.py"]),
    ],
)
def test_a_command_line_is_in_neither_report_nor_bundle(api, owner, command, kept):
    assert without_arguments(command) == kept
    client, run = api(owner), start(queued_run(owner, command=command, setup_command=["login", SECRET]))
    ingest(run.id, paired(fixed=9))
    files = files_of(exported(client, finish(run)))
    assert SECRET in run.name and not any(SECRET.encode() in content for content in files.values())
    assert json.loads(files["data/provenance.json"])["specification"]["command"] == kept
    link = client.post(f"/api/v1/runs/{run.id}/share/").json()["url"]
    assert Client().get(link).content.count(f"Custom run {run.id.hex[:8]}".encode()) == 2
    client.patch(f"/api/v1/runs/{run.id}/", {"name": r"<b>Sums \1"})
    report = Client().get(link).content.decode()
    assert r"<title>&lt;b&gt;Sums \1 · Heldout report</title>" in report and r"<h1>&lt;b&gt;Sums \1</h1>" in report


def test_an_import_says_whether_it_was_verified_or_self_reported(api, web, owner, outsider):
    for run, trust in ((managed_run(owner), "verified"), (reported_run(owner, paired(fixed=9)), "self_reported")):
        copy, said = imported(api(outsider), exported(api(owner), run)).json(), trust.replace("_", "-")
        assert copy["original_trust"] == trust and f"{said} on its own console" in "".join(describe(copy, "", None))
        for tab in ("", "comparison/"):
            page = text_of(web(outsider).get(f"/runs/{copy['id']}/{tab}"))
            assert f"imported on its own console: {said}" in page.lower()
        assert f"imported, {said}" in text_of(web(outsider).get("/runs/"))
        assert f"There it was {said}." in text_of(api(outsider).get(f"/api/v1/runs/{copy['id']}/report/"))


@pytest.mark.parametrize(
    "trace",
    [
        lambda asked, reply: {"input": asked, "output": reply},
        lambda asked, reply: (
            {"input": [{"role": "system", "content": "Hi"}, {"role": "user", "content": asked}]}
            | {"output": [{"role": "assistant", "content": reply}]}
        ),
        lambda asked, reply: {
            "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        },
    ],
    ids=["text", "conversations", "messages"],
)
def test_a_task_without_a_grading_is_shown_by_its_trace(api, web, owner, trace):
    replies = (("baseline", "failed", "=Lyon"), ("evaluation", "passed", "Paris"))
    events = [completion(phase, "f00d", outcome, **trace("Which <i>city?", reply)) for phase, outcome, reply in replies]
    run = reported_run(owner, [*events, completion("training", "other", input="Which river?")])
    client, pages, route = api(owner), web(owner), f"/api/v1/runs/{run.id}"
    for page in (pages.get(address("attempts", run)), pages.get(address("comparison", run))):
        assert all(text in text_of(page) for text in ("Which <i>city?", "=Lyon", "Paris"))
    assert "Which <i>city? not reported failed: =Lyon passed: Paris" in text_of(client.get(f"{route}/report/"))
    assert b"Which &lt;i&gt;city?" in files_of(exported(client, run))["data/report.html"]
    found = client.get(f"{route}/attempts/?q=CITY").json()["results"]
    assert [(row["task"], row["reply"]) for row in found] == [("Which <i>city?", "=Lyon"), ("Which <i>city?", "Paris")]
    rows = list(csv.DictReader(io.StringIO(client.get(f"{route}/attempts.csv").getvalue().decode())))
    assert [row["task"] for row in rows] == ["Which <i>city?", "Which <i>city?", "Which river?"]
    assert [row["answer"] for row in rows] == ["'=Lyon", "Paris", ""]
