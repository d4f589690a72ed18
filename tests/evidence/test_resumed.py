"""A custom run that is resumed, and does not score the untrained model again."""

import json

import pytest

from runs.actions.ingest import ingest
from runs.models import Run
from tests.evidence.builders import comparison, exported, files_of, imported
from tests.evidence.test_checkpoints import scored
from tests.pages.reading import address, text_of
from tests.support.runs import completion, finish, queued_run, start

BASELINE, EVALUATION = scored("baseline", 4, 20, input="q", output="a"), scored("evaluation", 18, 20, step=9)


@pytest.fixture
def line_of(api, owner):
    """Runs that resume one another, and report these events. All but the last are stopped."""

    def run_each(*reports):
        run = None
        for events in reports:
            if run:
                answer = api(owner).post(f"/api/v1/runs/{finish(run, 'stopped', 'user').id}/resume/", {})
            run = start(Run.objects.get(pk=answer.json()["id"]) if run else queued_run(owner))
            ingest(run.id, events)
        return run

    return run_each


def test_the_baseline_is_kept_over_several_resumes_and_in_the_bundle(api, web, owner, outsider, line_of, verify):
    run = line_of(BASELINE[:15], [*BASELINE[15:], completion("training", "train-0")], [], EVALUATION)
    assert "Taken from the run that this one resumes" in text_of(web(owner).get(address("run", run)))
    found = comparison(api(owner), finish(run))
    assert [found[name] for name in ("verdict", "pairs", "missing", "baseline_score")] == ["improved", 20, 0, 0.2]
    assert "Baseline Pass rate 20.0% 4 of 20 graded" in text_of(web(owner).get(address("run", run)))
    bundle = exported(api(owner), run)
    files = files_of(bundle)
    notes = {row["task_id"]: row["note"] for row in map(json.loads, files["data/results/baseline.jsonl"].splitlines())}
    assert notes["test-0"] == f"Kept from the resumed run {run.parent.parent.parent_id}."
    assert files["data/traces/baseline.jsonl"].count(b'"input":"q"') == 20
    assert verify(bundle).findings["comparison"]["verdict"] == "improved"
    assert imported(api(outsider), bundle).json()["verdict"] == "improved"


def test_a_baseline_that_is_scored_again_counts_once(api, owner, line_of):
    found = comparison(api(owner), finish(line_of(BASELINE, scored("baseline", 5, 20, source="b") + EVALUATION)))
    assert [found[name] for name in ("verdict", "method", "baseline_score")] == ["improved", "mcnemar", 0.25]


def test_what_was_wrong_with_the_earlier_run_is_kept_too(api, owner, line_of):
    def reason(*reports):
        return comparison(api(owner), finish(line_of(*reports)))["reason"]

    assert reason([*BASELINE, completion("baseline", "test-19")], [], EVALUATION) == "missing_evidence"
    assert reason([*BASELINE, completion("training", "test-3")], EVALUATION) == "held_out_leak"
    run = line_of(BASELINE, EVALUATION)
    run.parent.attempts.update(outcome="failed")
    assert comparison(api(owner), finish(run))["reason"] == "no_baseline"
