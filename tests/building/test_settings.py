"""A setting that the recipe's model declares reaches every place where people meet it."""

import tomllib

from recipes.definition import LABELS, Prompt, TrainerSettings, settings_of
from tests.building.own import saved
from tests.support.runs import QUICKSTART


def test_each_trainer_setting_is_in_the_file_the_schema_and_the_pages(client, web, member, task_set):
    settings, pages = settings_of(TrainerSettings), web(member)
    answer = saved(client)["trainer"]
    file = tomllib.loads(client.get("/api/v1/recipes/sums/export/").text)["trainer"]
    schemas = client.get("/api/v1/schema/").json()["components"]["schemas"]
    builder = pages.get(f"/recipes/new/?task_set={task_set.id}").text
    launch = pages.get(f"/recipes/{QUICKSTART}/").text

    assert file["open"] == list(schemas["Overrides"]["properties"]) == list(LABELS)
    for name, field in settings.items():
        assert file[name] == answer[name]
        assert schemas["TrainerChoice"]["properties"][name]["title"] == field.title
        assert f'for="id_trainer__{name}">{field.title}<' in builder
        assert (f'for="id_{name}">{field.title}' in launch) == (name in LABELS)
        assert f", {field.title.lower()} " in launch.lower()


def test_a_recipe_and_a_launch_refuse_a_value_in_the_same_words(client):
    recipe = saved(client, 400, trainer={"lora_rank": 513})
    launch = client.post("/api/v1/runs/", {"recipe": QUICKSTART, "settings": {"overrides": {"lora_rank": 513}}})
    assert recipe["detail"] == launch.json()["detail"] == "LoRA rank must be less than or equal to 512."


def test_a_derived_prompt_may_exceed_what_can_be_asked_for(client):
    prompt = {"system": "?" * 100_001, "max_new_tokens": 2**21}
    refused = saved(client, 400, prompt=prompt)["errors"]
    assert [each["field"] for each in refused] == ["prompt.system", "prompt.max_new_tokens"]
    assert Prompt.model_validate(prompt).max_new_tokens == 2**21
