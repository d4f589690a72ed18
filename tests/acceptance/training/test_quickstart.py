"""The quickstart at full size. Run with `-s` to see each seed's figures."""

from datetime import datetime

import pytest

from tests.support.runs import QUICKSTART

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)


@pytest.fixture(scope="module")
def api(consoles):
    stack = consoles.make().start()
    stack.api.comparison(stack.api.post(f"recipes/{QUICKSTART}/qualify/").json(), HOUR)
    yield stack.api
    consoles.destroy(stack)


def improvement(api, **settings):
    """The run, and its gain in points on 200 held-out tasks, which must be a verified one."""
    run = api.launch(recipe=QUICKSTART, settings=settings)
    comparison = api.comparison(run, HOUR)
    run = api.run(run)
    before, after = (run["phases"][phase]["passed"] for phase in ("baseline", "evaluation"))
    seconds = (datetime.fromisoformat(run["finished_at"]) - datetime.fromisoformat(run["started_at"])).total_seconds()
    print(f"{settings}: {before} -> {after} passed in {seconds:.0f} s, interval {comparison['interval']}")
    assert (comparison["verdict"], comparison["trust"], comparison["pairs"]) == ("improved", "verified", 200)
    findings = api.read(f"runs/{run['id']}/findings/")
    assert (findings["results"], [check["result"] for check in findings["checks"][:3]]) == ([], ["clear"] * 3)
    return run, 100 * (after - before) / 200


# The recipe's settings were chosen with other seeds, and on validation tasks.
@pytest.mark.parametrize("seed", range(10, 20))
def test_each_of_ten_seeds_gains_at_least_15_points(api, seed):
    assert improvement(api, seed=seed)[1] >= 15


def test_a_run_whose_rollouts_lag_by_two_steps_improves(api):
    run, _ = improvement(api, seed=20, overrides={"max_staleness": 2})
    [series] = api.read(f"runs/{run['id']}/metrics/?name=staleness")["results"]
    assert 1 < max(point["value"] for point in series["points"]) <= 2


def test_full_fine_tuning_improves_and_leaves_a_whole_model(api):
    run, _ = improvement(api, seed=21, overrides={"method": "full"})
    model = api.read(f"runs/{run['id']}/model/")
    assert [(each["path"], each["kind"]) for each in model["checkpoints"]] == [("model", "model")]
