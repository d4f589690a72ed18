"""The real 135M model is trained into a collapse, and into harming a guard. Run with `-s` to see the figures."""

import random

import pytest

from tests.acceptance.training.test_own_tasks import GOODS, HOUR, NAMES, spreadsheet

pytestmark = pytest.mark.timeout(2 * HOUR)

# The learning rate climbs through the range in which the model learns, and far beyond it.
COLLAPSING = b"""
id = "collapsing"
environment = { catalog = "reasoning-gym.chain_sum" }
trainer = { learning_rate = 2e-2, lr_scheduler_type = "constant_with_warmup", warmup_steps = 40 }
validation = { every = 2, tasks = 32, patience = 5 }
defaults = { tasks = 96, steps = 40 }
qualification = { tasks = 4, steps = 2 }
"""
# Taught to answer every note with a number, the model no longer names what a note is about.
FORGETTING = b"""
id = "forgetting"
environment = { task_set = "refund-notes" }
prompt = { max_new_tokens = 12, brevity = true, system = "" }
warm_start = { examples = 32, batch_size = 4, learning_rate = 2e-3 }
trainer = { learning_rate = 1e-4 }
defaults = { tasks = 32, steps = 1 }
qualification = { tasks = 2, steps = 1 }

[[guards]]
task_set = "goods"
prompt = { max_new_tokens = 32, brevity = true, system = "" }
grader = { parts = [{ kind = "regex", pattern = "(lamps|mugs|chairs|towels|cables|plates)" }] }
"""


def add_task_set(api, name, content, **options):
    upload = api.post("uploads/", params={"name": name}, data=content).json()
    assert api.post("task-sets/", json={"files": [{"upload": upload["id"]}], "options": options}).ok


def launched(api, file):
    recipe = api.post("recipes/", data=file, headers={"Content-Type": "application/toml"}).json()
    api.comparison(api.post(f"recipes/{recipe['id']}/qualify/").json(), HOUR)
    assert api.read(f"recipes/{recipe['id']}/")["unavailable_reason"] is None
    run = api.launch(recipe=recipe["id"])
    comparison = api.comparison(run, HOUR)
    print(comparison["verdict"], comparison["summary"], comparison["detail"], sep="\n")
    return run, comparison


def test_a_run_that_peaks_and_then_collapses_ships_its_peak(start_stack):
    _, comparison = launched(start_stack().api, COLLAPSING)
    scores = {point["step"]: point["score"] for point in comparison["validation"]["points"]}
    print(scores)

    peak, last = scores[comparison["step"]], scores[max(scores)]
    assert peak == max(scores.values()) and last < peak / 4 and comparison["validation"]["stopped_early"]
    assert (comparison["verdict"], comparison["trust"], comparison["look"]) == ("improved", "verified", 1)


def test_a_run_that_harms_a_guard_says_so(start_stack):
    stack, draw = start_stack(), random.Random(0)
    facts = ((draw.choice(NAMES), draw.choice(GOODS), 1000 + 37 * number) for number in range(32))
    rows = "".join(
        f"{name} returned 3 {goods} from order {order}. What was returned?,{goods}\n" for name, goods, order in facts
    )
    add_task_set(stack.api, "refund-notes.xlsx", spreadsheet())
    add_task_set(stack.api, "goods.csv", f"question,answer\n{rows}".encode(), evaluation_only=True)
    run, comparison = launched(stack.api, FORGETTING)

    verdicts = {row["name"]: row["verdict"] for row in comparison["environments"]}
    assert verdicts == {"goods": "regressed", "refund-notes": "improved"}
    assert (comparison["verdict"], comparison["trust"], comparison["look"]) == ("regressed", "verified", 1)
    assert comparison["summary"].startswith("The guard goods regressed")
    print(shown := stack.heldout("show", run["id"]).stdout)
    assert "goods: regressed" in shown
