"""The multi-turn run that docs/reference/measurements.md reports. Run with `-s` to see its figures."""

from collections import defaultdict
from statistics import fmean

import pytest

RECIPE = "2048-135m"
HOUR = 3600


@pytest.mark.timeout(2 * HOUR)
def test_a_game_of_2048_trains_on_groups_with_contrast_and_gets_a_verified_verdict(new_stack):
    api = new_stack().start().api
    qualifying = api.post(f"recipes/{RECIPE}/qualify/").json()
    api.comparison(qualifying, HOUR)
    recipe = api.read(f"recipes/{RECIPE}/")
    assert recipe["available"], f"{recipe['unavailable_reason']}\n{api.log(qualifying)}"
    run = api.launch(recipe=RECIPE)
    comparison = api.comparison(run, HOUR)
    print(api.log(run), recipe.get("qualification"), api.run(run), comparison, sep="\n")
    groups = defaultdict(list)
    for attempt in api.rows(f"runs/{run['id']}/attempts/"):
        groups[attempt["group"] or attempt["phase"]].append(attempt)
    for name, attempts in groups.items():
        rewards, turns = [each["reward"] for each in attempts], [each["usage"]["turns"] for each in attempts]
        passed = sum(each["outcome"] == "passed" for each in attempts)
        spread = f"reward {fmean(rewards):.2f} ({min(rewards):.2f} to {max(rewards):.2f})"
        print(f"{name}: {passed} of {len(attempts)} passed, {spread}, {fmean(turns):.1f} turns")
    print(api.read(f"runs/{run['id']}/health/"))
    trained = [attempts for attempts in groups.values() if attempts[0]["phase"] == "training"]
    assert any(len({each["reward"] for each in attempts}) > 1 for attempts in trained)
    assert any(each["usage"]["turns"] > 2 for attempts in trained for each in attempts)
    assert (comparison["trust"], comparison["pairs"]) == ("verified", 40)
    assert {check["result"] for check in comparison["checks"]} == {"passed"}
