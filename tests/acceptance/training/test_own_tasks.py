"""An uploaded spreadsheet and the real 135M model. Run with `-s` to see the figures."""

import io
import random

import pytest
from openpyxl import Workbook

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana"]
GOODS = ["lamps", "mugs", "chairs", "towels", "cables", "plates"]
NOTES = [
    "{name} returned {count} {goods} from order {order} and got ${refund} back.",
    "Order {order}: ${refund} refunded to {name} for {count} {goods}.",
    "We paid {name} ${refund} for {count} broken {goods} in order {order}.",
]
QUESTIONS = {"order": "Which order was it?", "count": "How many items?", "refund": "How much was the refund?"}
RECIPE = b"""
id = "refund-notes"

[environment]
task_set = "refund-notes"

[prompt]
max_new_tokens = 12
brevity = true

# Untrained, the model talks on past any limit, so its attempts would all fail alike and teach GRPO nothing.
[warm_start]
examples = 16
batch_size = 4
learning_rate = 1e-3

[trainer]
learning_rate = 1e-4

[defaults]
tasks = 64
steps = 8

[qualification]
tasks = 4
steps = 1
"""


def spreadsheet():
    draw, book = random.Random(0), Workbook()
    book.active.append(["Question", "Answer"])
    for _ in range(600):
        facts = {"order": draw.randint(1000, 9999), "count": draw.randint(2, 9), "refund": draw.randint(10, 99)}
        note = draw.choice(NOTES).format(name=draw.choice(NAMES), goods=draw.choice(GOODS), **facts)
        asked = draw.choice(list(QUESTIONS))
        book.active.append([f"{note} {QUESTIONS[asked]}", facts[asked]])
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def test_an_uploaded_file_reaches_a_verified_improvement(start_stack):
    api = start_stack().api
    upload = api.post("uploads/", params={"name": "refund-notes.xlsx"}, data=spreadsheet()).json()
    print("splits:", api.post("task-sets/", json={"files": [{"upload": upload["id"]}]}).json()["splits"])
    recipe = api.post("recipes/", data=RECIPE, headers={"Content-Type": "application/toml"}).json()
    api.comparison(api.post(f"recipes/{recipe['id']}/qualify/").json(), HOUR)
    assert api.read(f"recipes/{recipe['id']}/")["unavailable_reason"] is None

    run = api.launch(recipe=recipe["id"])
    comparison = api.comparison(run, HOUR)
    run = api.run(run)
    print(run["phases"], f"${run['cost']}", comparison, sep="\n")
    assert (comparison["verdict"], comparison["trust"], comparison["pairs"]) == ("improved", "verified", 64)


def test_a_base_model_qualifies_with_the_default_prompt_and_reaches_a_verified_comparison(start_stack):
    api = start_stack().api
    upload = api.post("uploads/", params={"name": "refund-notes.xlsx"}, data=spreadsheet()).json()
    api.post("task-sets/", json={"files": [{"upload": upload["id"]}]}).raise_for_status()
    body = {
        "id": "base",
        "environment": {"task_set": "refund-notes"},
        "model": {"id": "HuggingFaceTB/SmolLM2-135M"},
        "defaults": {"tasks": 32, "steps": 3},
        "qualification": {"tasks": 8, "steps": 1},
    }
    print(recipe := api.post("recipes/", json=body).json())
    api.comparison(api.post(f"recipes/{recipe['id']}/qualify/").json(), HOUR)
    print(qualified := api.read(f"recipes/{recipe['id']}/"))
    assert qualified["unavailable_reason"] is None
    comparison = api.comparison(run := api.launch(recipe=recipe["id"]), HOUR)
    print(api.run(run)["phases"], comparison, sep="\n")
    assert (comparison["trust"], comparison["pairs"]) == ("verified", 32)
