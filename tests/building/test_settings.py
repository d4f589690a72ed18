"""A setting that the recipe's model declares reaches every place where people meet it."""

import re
import tomllib

from recipes.definition import LABELS, METHODS, Prompt, TrainerSettings, find_recipe, settings_of
from tests.building.own import saved
from tests.support.runs import QUICKSTART


def test_each_trainer_setting_is_in_the_file_the_schema_and_the_pages(client, web, member, task_set):
    settings, pages = settings_of(TrainerSettings), web(member)
    answer = saved(client, trainer={"epsilon_high": 0.28})["trainer"]
    file = tomllib.loads(client.get("/api/v1/recipes/sums/export/").text)["trainer"]
    schemas = client.get("/api/v1/schema/").json()["components"]["schemas"]
    builder = pages.get(f"/recipes/new/?task_set={task_set.id}").text
    launch = pages.get("/recipes/sums/").text

    assert file["open"] == list(schemas["Overrides"]["properties"]) == list(LABELS)
    for name, field in settings.items():
        assert file[name] == answer[name]
        assert schemas["TrainerChoice"]["properties"][name]["title"] == field.title
        assert re.search(f'id_trainer__{name}"[^>]*>\\s*(<[^>]*>\\s*)?{field.title}\\s*<', builder)
        assert (f'for="id_{name}">{field.title}' in launch) == (name in LABELS)
        assert f", {field.title.lower()} " in launch.lower()


def test_a_recipe_and_a_launch_refuse_a_value_in_the_same_words(client):
    recipe = saved(client, 400, trainer={"lora_rank": 513})
    launch = client.post("/api/v1/runs/", {"recipe": QUICKSTART, "settings": {"overrides": {"lora_rank": 513}}})
    assert recipe["detail"] == launch.json()["detail"] == "LoRA rank must be less than or equal to 512."


def test_the_default_learning_rate_suits_the_method(client):
    rates = {method: saved(client, trainer={"method": method})["trainer"]["learning_rate"] for method in METHODS}
    assert rates == {"lora": 3e-4, "qlora": 3e-4, "full": 3e-5}
    assert saved(client, trainer={"method": "full"}, warm_start={})["warm_start"]["learning_rate"] == 3e-5


def test_a_launch_that_changes_the_method_gets_its_rate_unless_it_names_one():
    own = find_recipe(QUICKSTART).trainer
    full = own.overridden({"method": "full"})
    assert (full.learning_rate, full.overridden({"method": "qlora"}).learning_rate) == (3e-5, 3e-4)
    assert own.overridden({"method": "full", "learning_rate": 1e-4}).learning_rate == 1e-4


def test_a_derived_prompt_may_exceed_what_can_be_asked_for(client):
    prompt = {"system": "?" * 100_001, "max_new_tokens": 2**21}
    refused = saved(client, 400, prompt=prompt)["errors"]
    assert [each["field"] for each in refused] == ["prompt.system", "prompt.max_new_tokens"]
    assert Prompt.model_validate(prompt).max_new_tokens == 2**21
