"""The shipped harness recipe at full size, through a console. Run with `-s` to see its transfer matrix."""

from collections import defaultdict

import pytest

from tests.support.harnesses import harness_folder_with
from tests.support.jobs import processes_of
from tests.support.waiting import wait_until

HOUR = 3600
RECIPE = "harnesses-135m"
TRAINED_ON = {"pi-minimal": True, "claude-code-minimal": True, "mini-swe-agent-minimal": False}
pytestmark = pytest.mark.timeout(2 * HOUR)


@pytest.fixture(scope="module")
def stack(consoles, tmp_path_factory):
    folder = harness_folder_with(tmp_path_factory.mktemp("harnesses"), *TRAINED_ON)
    # Two slots give the model half of the cores, and leave the rest to the harnesses.
    stack = consoles.make("--slots", "2", env={"HELDOUT_HARNESSES": str(folder)}).start()
    checked = stack.heldout("harness", "check", *TRAINED_ON)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    qualification = wait_until(lambda: stack.api.post(f"recipes/{RECIPE}/qualify/")).json()
    stack.api.comparison(qualification, HOUR)
    print(stack.api.log(qualification))
    yield stack
    consoles.destroy(stack)


def series(api, run, name):
    [found] = api.rows(f"runs/{run['id']}/metrics/", name=name)
    return {point["step"]: point["value"] for point in found["points"]}


def test_a_model_is_trained_in_two_harnesses_and_scored_in_three(stack, tmp_path):
    api = stack.api
    run = api.launch(recipe=RECIPE)
    comparison = api.comparison(run, HOUR)
    (bundle := tmp_path / "evidence.zip").write_bytes(api.get(f"runs/{run['id']}/evidence/").content)
    print(api.log(run), api.run(run), comparison, f"The evidence is in {bundle}.", sep="\n")
    assert (api.run(run)["status"], comparison["trust"]) == ("succeeded", "verified")
    matrix = comparison["transfer"]["harnesses"]
    assert {row["harness"]: row["trained_on"] for row in matrix} == TRAINED_ON
    assert all(row[model]["errors"] == 0 for row in matrix for model in ("baseline", "warm_start", "evaluation"))

    groups = defaultdict(list)
    for attempt in api.rows(f"runs/{run['id']}/attempts/", phase="training"):
        groups[attempt["step"], attempt["task_id"], attempt["harness"]].append(attempt["reward"])
    gradients, gaps = series(api, run, "grad_norm"), series(api, run, "logprob_gap")
    print(dict(groups), gradients, gaps, sep="\n")
    assert {harness for _, _, harness in groups} == {name for name, trained in TRAINED_ON.items() if trained}
    assert any({0, 1} <= set(rewards) and gradients[step] > 0 for (step, _, _), rewards in groups.items())
    assert max(gaps.values()) < 0.05


def test_a_stop_leaves_no_sandbox(stack):
    run = stack.api.launch(recipe=RECIPE, mode="evaluate")
    wait_until(
        lambda: any("bridge.js" in " ".join(each.as_dict(["cmdline"])["cmdline"] or []) for each in processes_of(run)),
        HOUR,
    )
    stack.api.stop(run)
    stack.api.comparison(run)
    assert stack.api.run(run)["status"] == "stopped"
    assert not processes_of(run)
    assert not list(stack.folder.rglob("heldout-rollout-*"))
