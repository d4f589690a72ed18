"""Runs that score several checkpoints, on validation tasks or on the held-out ones."""

import json
import random
from importlib import import_module

import pytest
from django.db import connection

from heldout.cli.following import describe
from runs.actions.ingest import ingest
from runs.models import PhaseTally
from tests.evidence.builders import comparison, exported, files_of, imported, paired, reported_run, resigned
from tests.pages.reading import address, text_of
from tests.support.runs import completion, external_run

VALIDATION = "data/results/validation.jsonl"


def scored(phase, passed, tasks=100, prefix="test", **fields):
    return [
        completion(phase, f"{prefix}-{n}", "passed" if n < passed else "failed", reward=int(n < passed), **fields)
        for n in range(tasks)
    ]


def phases_of(client, run):
    return client.get(f"/api/v1/runs/{run.id}/").json()["phases"]


def test_the_evaluation_figure_is_the_last_checkpoints(api, web, owner):
    looks = [*scored("evaluation", 50, step=10), *scored("evaluation", 21, step=30), *scored("evaluation", 40, step=20)]
    run = reported_run(owner, scored("baseline", 30) + looks)
    client, pages = api(owner), web(owner)
    shown = client.get(f"/api/v1/runs/{run.id}/").json()
    last = {"attempts": 100, "pass_rate": 0.21, "mean_reward": 0.21, "step": 30, "earlier_attempts": 200}
    assert last.items() <= shown["phases"]["evaluation"].items()
    assert client.get("/api/v1/runs/").json()["results"][0]["phases"] == shown["phases"]
    assert comparison(client, run)["evaluation_score"] == 0.21
    assert "evaluation, step 30 100 21.0% (21/100)" in " ".join(" ".join(describe(shown, "", None)).split())
    overview = text_of(pages.get(address("run", run)))
    assert "Evaluation step 30 Pass rate 21.0% 21 of 100 graded" in overview and "Attempts 400" in overview
    for path in ("/", "/runs/"):
        assert "21.0% 21/100 Evaluation, step 30" in text_of(pages.get(path))
    assert "Baseline 100 Evaluation 300 Passed 141 Failed 259" in text_of(pages.get(address("attempts", run)))


@pytest.mark.parametrize("seed", range(4))
def test_the_last_checkpoint_is_found_in_any_order_and_by_the_upgrade(owner, seed):
    chance, run = random.Random(seed), external_run(owner)
    steps = [0, 5, 7, None][: 4 - seed]
    events = [
        completion("evaluation", n, chance.choice(["passed", "failed", "error"]), step=step, reward=1)
        for step in steps
        for n in range(6)
    ]
    starts = [{**event, "kind": "task_started"} for event in events] + [
        {"kind": "task_started", "phase": "evaluation", "task_id": "unfinished", "step": steps[-1]}
    ]
    arrivals = chance.sample(events + starts, len(events + starts))
    for start in range(0, len(arrivals), 5):
        ingest(run.id, arrivals[start : start + 5])

    def counts(some):
        passed, failed, errors = (sum(e["outcome"] == name for e in some) for name in ("passed", "failed", "error"))
        return {"passed": passed, "failed": failed, "errors": errors, "in_progress": 1, "reward_sum": passed + failed}

    expected = counts(events[-6:]) | {"step": steps[-1], "earlier_attempts": len(events) - 6}
    assert PhaseTally.objects.values(*expected).get() == expected
    PhaseTally.objects.update(**counts(events), step=None, earlier_attempts=0)
    with connection.cursor() as cursor:
        cursor.execute(import_module("runs.migrations.0011_last_checkpoint").KEEP_THE_LAST_CHECKPOINT)
    assert PhaseTally.objects.values(*expected).get() == expected


def test_validation_is_shown_apart_and_never_touches_the_verdict(api, web, owner, outsider, verify):
    events = [*paired(3, 12, 1, 4), completion("training", "train-0")]
    validation = [
        *scored("validation", 20, 20, step=1),
        *scored("validation", 1, 4, "train", step=2, input="q"),
        completion("validation", "own", "error", step=2),
    ]
    plain, run = reported_run(owner, events), reported_run(owner, events + validation)
    client = api(owner)
    bundle, without = exported(client, run), files_of(exported(client, plain))
    files = files_of(bundle)
    assert json.loads(files["data/comparison.json"])["verdict"] == comparison(client, run)["verdict"] == "improved"
    for name in ("pairs", "missing", "looks", "p_value", "interval"):
        assert comparison(client, run)[name] == comparison(client, plain)[name]
    assert VALIDATION not in without and "validation" not in phases_of(client, plain)
    assert files[VALIDATION].count(b"\n") == 25 and files["data/traces/validation.jsonl"].count(b"\n") == 4

    phases = phases_of(client, run)
    assert list(phases) == ["baseline", "training", "validation", "evaluation"]
    assert {"pass_rate": 0.25, "errors": 1, "step": 2, "earlier_attempts": 20}.items() <= phases["validation"].items()
    assert len(client.get(f"/api/v1/runs/{run.id}/attempts/?phase=validation").json()["results"]) == 25
    assert "Validation step 2 Pass rate 25.0%" in text_of(web(owner).get(address("run", run)))
    assert "Validation 25" in text_of(web(owner).get(address("attempts", run)))

    assert verify(bundle).status == 0
    copy = imported(api(outsider), bundle).json()
    assert copy["phases"] == phases
    assert files_of(api(outsider).get(f"/api/v1/runs/{copy['id']}/evidence/").getvalue()) == files
    shortened = files | {VALIDATION: files[VALIDATION].split(b"\n", 1)[1]}
    assert verify(resigned(shortened)).named == {VALIDATION: "invalid"}
