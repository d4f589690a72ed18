"""Recipes for the environments that need an operator's folder, a program or a model that sees."""

from recipes.queries.availability import availability_of
from recipes.queries.recipes import inputs_of, recipe_of
from tests.building.own import saved
from tests.support.runs import make_worker


def test_officeqa_is_scored_whole_by_a_worker_that_offers_its_folder_and_never_trained_on(api, web, member):
    client = api(member)
    recipe = recipe_of(member.team, saved(client, environment={"catalog": "officeqa.pro-v2"})["id"])
    assert (recipe.trainable, recipe.defaults.tasks) == (False, 90)
    assert [(each.name, each.folder) for each in inputs_of(recipe)] == [("officeqa", "officeqa")]
    make_worker()
    assert "HELDOUT_INPUT_FOLDERS" in availability_of(recipe).reason
    assert client.get("/api/v1/environments/officeqa.pro/").json()["status"] == "reference"
    offering = make_worker(folders=["officeqa"])
    assert availability_of(recipe).workers == (offering,)
    assert client.get("/api/v1/environments/officeqa.pro/").json()["status"] == "untried"
    assert "never on the published ones" in web(member).get("/catalog/officeqa.full/").text
    refusal = saved(client, 400, environment={"adapter": "officeqa", "name": "easy"})
    assert "It has: pro, full, pro-v2" in refusal["detail"]


def test_screens_get_a_model_that_sees(api, member):
    for name, entry in {"page": "miniwob.click-button.screenshots", "desk": "desktop.errands"}.items():
        recipe = recipe_of(member.team, saved(api(member), id=name, environment={"catalog": entry})["id"])
        assert recipe.media == ["image"] and "VLM" in recipe.model.id
