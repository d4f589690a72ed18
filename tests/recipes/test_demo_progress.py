import pytest

from console.cli.quickstart import _progress
from recipes.actions.launch import launch
from runs.actions.ingest import ingest
from tests.support.runs import QUICKSTART, completion, make_worker, mark_qualified, start


@pytest.mark.parametrize(("estimate", "ending"), [(0.3, ""), (90, ", about 1m 30s left")])
def test_the_demo_estimates_no_less_than_a_second(owner, estimate, ending):
    make_worker()
    mark_qualified(owner)
    run = start(launch(owner, {"recipe": QUICKSTART, "spending_limit": "1", "mode": "evaluate"}))
    (phase,) = run.plan
    ingest(run.id, [completion(phase=phase, task_id="1")])
    run.estimate = {phase: estimate}
    assert _progress(run) == f"{phase.capitalize()}: 1 of 200 attempts{ending}"
