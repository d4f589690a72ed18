"""Recipes with several environments, guards, validation and sampled scoring: from a file, the form and a launch."""

import re

import pytest

from recipes.queries.recipes import recipe_of
from runs.models import Run
from tests.building.own import WORDS, saved, task_set_of
from tests.plans.forms import fields_of, text_of
from tests.support.runs import mark_qualified

FILE = """
id = "mix"
[prompt]
max_new_tokens = 24

[[environments]]
task_set = "sums"
weight = 3

[[environments]]
catalog = "reasoning-gym.chain_sum"
prompt = { system = "Add them." }

[[guards]]
task_set = "words"
label = "spelling"
[[guards.grader.parts]]
kind = "exact"

[validation]
every = 5
tasks = 16
patience = 2

[evaluation]
attempts = 4
"""


@pytest.fixture(autouse=True)
def words(member):
    return task_set_of(member, "words", WORDS)


def from_file(client, text=FILE):
    return client.post("/api/v1/recipes/", text, content_type="application/toml")


def test_each_environment_has_its_own_grader_and_prompt_and_the_file_comes_back(client, task_set, words):
    recipe = from_file(client).json()
    members = {each["name"]: each for each in (*recipe["environments"], *recipe["guards"])}

    assert {name: each.get("weight") for name, each in members.items()} == {"sums": 3, "chain_sum": 1, "spelling": None}
    assert [each["prompt"]["max_new_tokens"] for each in members.values()] == [24, 24, 256]
    assert members["chain_sum"]["prompt"]["system"] == "Add them." != members["sums"]["prompt"]["system"]
    assert [members[name]["grader"]["parts"][0]["kind"] for name in ("sums", "spelling")] == ["numeric", "exact"]
    assert recipe["validation"] == {"every": 5, "tasks": 16, "keep": "best", "patience": 2}
    assert recipe["evaluation"] == {"attempts": 4, "temperature": 0.6}
    assert from_file(client, client.get("/api/v1/recipes/mix/export/").text).status_code == 200
    assert client.delete(f"/api/v1/task-sets/{words.id}/").status_code == 409


def test_a_list_of_one_environment_is_the_plain_recipe(client):
    saved(client)
    assert saved(client, 200, environment=None, environments=[{"task_set": "sums", "weight": 2}])["environments"] == []


@pytest.mark.parametrize(
    ("change", "field", "words_in_it"),
    [
        (('task_set = "words"', 'task_set = "wrods"'), "guards.0.task_set", "Guard 1: The team has no task set"),
        (('label = "spelling"', 'label = "spelling"\nweight = 1'), "guards.0.weight", "not a known field"),
        (("weight = 3", "weight = 0"), "environments.0.weight", "Environment 1: weight must be greater than 0"),
        (("weight = 3", 'label = "spelling"'), "guards.0.label", "Another environment has this label"),
        (("[validation]", '[environment]\ntask_set = "sums"\n[validation]'), "environment", "either one"),
        (("attempts = 4", "attempts = 4\ntemperature = 0"), "evaluation.temperature", "would be the same"),
        (("every = 5", 'keep = "first"'), "validation.keep", "'best' or 'last'"),
    ],
)
def test_a_mistake_names_its_place(client, change, field, words_in_it):
    response = from_file(client, FILE.replace(*change))
    assert response.status_code == 400 and field in response.text and words_in_it in response.text, response.text


def test_a_launch_plans_every_environment_and_allows_for_their_number(client, member, task_set, words):
    from_file(client)
    mark_qualified(member, "mix")
    body = {"recipe": "mix", "spending_limit": "5", "settings": {"tasks": 100, "steps": 20}}
    effect = client.post("/api/v1/runs/preview/", body).json()["detectable_effect"]
    run = Run.objects.get(pk=client.post("/api/v1/runs/", body).json()["id"])

    sums, guarded = task_set.splits, words.splits["held_out"]
    assert effect["tasks"] == sums["held_out"] + 100 and "4 tests share the level" in effect["assumption"]
    assert run.plan["evaluation"] == 4 * (sums["held_out"] + 100 + guarded)
    assert run.plan["validation"] == 4 * (sums["validation"] + 16)
    assert run.environment_label == "sums + chain_sum, guarding spelling"
    assert [item.name for item in run.specification.inputs] == ["tasks", f"tasks-{words.sha256[:16]}"]


def test_the_builder_adds_a_guard_and_keeps_a_copied_mix_whole(web, member, client, task_set, words):
    pages, url = web(member), f"/recipes/new/?task_set={task_set.id}"
    guard = {"members-0-tasks": str(words.id), "members-0-use": "guards", "members-0-system": "Spell."}
    form = (
        fields_of(pages.get(url)) | guard | {"validates": "on", "validation__every": "3", "evaluation__attempts": "2"}
    )

    refused = pages.post(url, form | {"members-0-others": "[prompt]\nmax_turns = 0"})
    assert refused.status_code == 400 and "Guard 1: turns in an episode must be" in text_of(refused)
    assert "never trained on" in text_of(pages.get(pages.post(url, form).url))
    recipe = recipe_of(member.team, "sums")
    assert [(each.name, each.prompt.system) for each in recipe.guards] == [("words", "Spell.")]
    assert (recipe.validation.every, recipe.validation.keep, recipe.evaluation.temperature) == (3, "best", 0.6)

    from_file(client)
    copy = fields_of(pages.get(url := "/recipes/new/?from=mix"))
    assert pages.post(url, copy).url == "/recipes/mix@1/"
    pages.post(url, copy | {"members-0-tasks": "", "weight": "2", "defaults__tasks": "5", "qualification__tasks": "2"})
    assert [(each.name, each.weight) for each in recipe_of(member.team, "mix").members] == [
        ("sums", 2),
        ("spelling", None),
    ]


def test_an_empty_number_of_a_check_shows_its_default(client, web, member):
    from_file(client)
    assert re.search(
        r'name="parts-1-timeout_seconds"[^>]*placeholder="10"', web(member).get("/recipes/new/?from=mix").text
    )
