"""Each adapter with the real 135M model. A qualification is a whole small run: baseline, training and evaluation."""

from contextlib import nullcontext

import pytest

from tests.support.servers import EnvironmentServer

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

# On the ports that their recipes name.
SERVERS = {
    "openenv-sums-135m": EnvironmentServer("examples.servers.openenv_sums:app", port=8101),
    "ors-sums-135m": EnvironmentServer("examples.servers.ors_sums:app", port=8102),
}
OWN_SCORER = {
    "id": "own-scorer",
    "environment": {
        "adapter": "reasoning_gym",
        "name": "chain_sum",
        "settings": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1},
    },
    "grader": {"kind": "environment"},
    "prompt": {"system": "Reply with only the number.", "max_new_tokens": 16, "brevity": True},
    "trainer": {"prompts_per_step": 2, "samples_per_prompt": 8},
    "qualification": {"tasks": 4, "steps": 3},
}


@pytest.fixture(scope="module")
def api(consoles):
    hosts = " ".join(server.host for server in SERVERS.values())
    stack = consoles.make(env={"HELDOUT_ENVIRONMENT_HOSTS": hosts}).start()
    yield stack.api
    consoles.destroy(stack)


def assert_qualifies(api, recipe):
    started = api.post(f"recipes/{recipe}/qualify/")
    assert started.ok, started.text
    comparison = api.comparison(started.json(), HOUR)
    run, after = api.run(started.json()), api.read(f"recipes/{recipe}/")
    counts = ", ".join(f"{name} {phase['passed']}/{phase['attempts']}" for name, phase in run["phases"].items())
    print(f"\n{recipe}: {counts} passed; {comparison['verdict']}, {comparison['trust']}; cost ${run['cost']}")
    assert (run["status"], comparison["trust"]) == ("succeeded", "verified"), api.log(run)[-3000:]
    assert all(phase["attempts"] and not phase["errors"] for phase in run["phases"].values())
    # Among a qualification's checks is that training changed the adapter.
    assert after["available"], after["unavailable_reason"]


@pytest.mark.parametrize("recipe", [*SERVERS, "click-button-135m", "2048-135m"])
def test_a_shipped_recipe_trains_to_verified_evidence(api, recipe):
    with SERVERS.get(recipe, nullcontext()):
        assert_qualifies(api, recipe)


def test_reasoning_gym_trains_on_its_own_scorer(api):
    saved = api.post("recipes/", json=OWN_SCORER)
    assert saved.status_code == 201, saved.text
    assert_qualifies(api, saved.json()["id"])
