"""Programs that score the same tasks again with no step: after each epoch, as samples, or after a restart."""

import pytest

from heldout.cli.following import describe
from runs.actions.ingest import ingest
from tests.evidence.builders import comparison, exported, imported, reported_run
from tests.evidence.test_checkpoints import phases_of, scored
from tests.pages.reading import address, text_of
from tests.support.runs import completion, external_run, finish

TRAINING = {
    "attempts": lambda epoch: [completion("training", f"train-{epoch}")],
    "metrics": lambda epoch: [{"kind": "metric", "step": epoch, "values": {"loss": 1}}],
    "none": lambda epoch: [],
}


def baseline(times):
    return [event for n in range(1, times + 1) for event in scored("baseline", 20, attempt=n)]


def epochs(training, scores=(50, 80, 20)):
    passes = (TRAINING[training](n) + scored("evaluation", score, attempt=n) for n, score in enumerate(scores, 1))
    return [event for events in passes for event in events]


@pytest.mark.parametrize(
    ("times", "training", "batch", "figure"),
    [(1, "attempts", 70, 0.2), (3, "metrics", 1000, 0.2), (1, "none", 1000, None), (3, "none", 70, None)],
)
def test_epochs_are_not_pooled(api, web, owner, outsider, verify, times, training, batch, figure):
    run, events, client = external_run(owner), baseline(times) + epochs(training), api(owner)
    for start in range(0, len(events), batch):
        for _ in ("sent", "sent again"):
            ingest(run.id, events[start : start + batch])
    found = comparison(client, finish(run))
    assert (found["verdict"], "its own step" in found["detail"]) == ("unavailable", True)
    shown = phases_of(client, run)["evaluation"]
    assert (shown["pass_rate"], shown["mean_reward"]) == (figure, figure)
    assert shown["attempts"] + shown["earlier_attempts"] == 300
    assert ("20 of 100 graded" if figure else "The score is unavailable") in text_of(
        web(owner).get(address("run", run))
    )
    assert "Evaluation 300" in text_of(web(owner).get(address("attempts", run)))
    bundle = exported(client, run)
    assert verify(bundle).findings["comparison"]["verdict"] == "unavailable"
    assert imported(api(outsider), bundle).json()["phases"]["evaluation"]["pass_rate"] is None


def test_the_first_evaluation_is_no_figure_once_a_later_one_was_rejected(api, web, owner):
    run = external_run(owner)
    ingest(run.id, baseline(1) + [event | {"attempt": 1} for event in epochs("metrics")])
    shown = api(owner).get(f"/api/v1/runs/{run.id}/").json()
    assert {"pass_rate": None, "mixed": True}.items() <= shown["phases"]["evaluation"].items()
    pages = [text_of(web(owner).get(path)) for path in (address("run", run), "/runs/", "/")]
    for text in (*pages, " ".join(describe(shown, "", None))):
        assert "50.0%" not in text and "50/100" not in text


@pytest.mark.parametrize("training", TRAINING)
def test_samples_of_one_model_keep_their_verdict(api, owner, training):
    run = reported_run(owner, baseline(3) + TRAINING[training](1) + epochs("none", (58, 62, 60)))
    assert comparison(api(owner), run)["verdict"] == "improved"
    assert phases_of(api(owner), run)["evaluation"]["pass_rate"] == 0.6


def test_so_do_ranks_whose_events_arrive_one_rank_after_the_other(api, owner):
    own = baseline(1) + epochs("attempts", [60])
    run = reported_run(owner, [event | {"source": rank} for rank in "ab" for event in own])
    assert {"verdict": "improved", "missing": 0}.items() <= comparison(api(owner), run).items()


@pytest.mark.parametrize("reached", [30, 100])
def test_a_restarted_job_may_score_its_baseline_again(api, owner, verify, reached):
    cut_short = {"kind": "task_started", "phase": "baseline", "task_id": "test-30", "source": "first"}
    first = [*scored("baseline", 20, source="first")[:reached], cut_short]
    run = reported_run(owner, first + scored("baseline", 25, source="second") + scored("evaluation", 60, step=9))
    found = comparison(api(owner), run)
    assert [found[name] for name in ("verdict", "missing", "baseline_score")] == ["improved", 0, 0.2]
    assert verify(exported(api(owner), run)).findings["comparison"]["verdict"] == "improved"


def test_an_early_evaluation_with_no_step_does_not_pass_for_the_last(api, owner):
    later = TRAINING["metrics"](2) + scored("evaluation", 20, step=2)
    run = reported_run(owner, baseline(1) + epochs("metrics", [80]) + later)
    assert comparison(api(owner), run)["verdict"] == "unavailable"
    assert phases_of(api(owner), run)["evaluation"]["pass_rate"] is None
