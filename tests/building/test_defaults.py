import pytest

from recipes.definition import find_recipe


@pytest.mark.parametrize(
    ("entry", "shipped"), [("textarena.wordle", "2048-135m"), ("miniwob.enter-text", "click-button-135m")]
)
def test_a_recipe_does_not_start_from_another_games_words_and_limits(api, member, entry, shipped):
    client = api(member)
    assert client.post("/api/v1/recipes/", {"id": "mine", "environment": {"catalog": entry}}).status_code == 201
    mine, other = member.team.recipes.get().recipe, find_recipe(shipped)
    assert mine.prompt.system != other.prompt.system
    assert mine.prompt.max_new_tokens > other.prompt.max_new_tokens
    assert mine.prompt.max_turns is None
    assert mine.grader.description != other.grader.description
