"""The GPU recipes' tasks, prompts, graders and harnesses, end to end on a CPU. A tiny random Qwen3 stands in."""

import pytest

from recipes.definition import Model, all_recipes
from tests.support.harnesses import harness_folder_with
from tests.training.conftest import one_thread  # noqa: F401
from tests.training.families import family_policy
from tests.training.jobs import request_for, run
from tests.training.multimodal import save_media_model


@pytest.mark.parametrize("recipe", [r for r in all_recipes() if r.runtime.device == "cuda"], ids=lambda r: r.id)
def test_it_trains_and_its_environment_passes_the_check(recipe, tmp_path, monkeypatch):
    if recipe.harnesses:
        monkeypatch.setenv("HELDOUT_HARNESSES", str(harness_folder_with(tmp_path / "own", *recipe.harnesses.names)))
    if recipe.media:
        save_media_model("qwen3-vl", tmp_path / "inputs/model")
        # Its patches are a quarter as wide as the real model's.
        sizes = {name: pixels // 16 for name, pixels in recipe.prompt.processor_options["size"].items()}
        prompt = recipe.prompt.model_copy(update={"processor_options": {"size": sizes}})
        recipe = recipe.model_copy(update={"prompt": prompt})
    else:
        family_policy("qwen3", tmp_path / "inputs/model", max_position_embeddings=40960)
    changes = {
        "model": Model(id="tiny", folder="tiny"),
        "trainer": recipe.trainer.model_copy(update={"prompts_per_step": 1, "samples_per_prompt": 2}),
    }
    request = request_for(recipe.model_copy(update=changes), qualification=True, tasks=1, steps=2, max_new_tokens=16)
    done = run(tmp_path / "run", request, inputs=tmp_path / "inputs")
    assert done.status == 0, (done.folder / "failure").read_text()
    done.assert_manifest_matches_events()
    print(*done.report.checks, sep="\n")
    # Random weights never end a reply.
    assert {name for name, result in done.checks().items() if result == "failed"} <= {"Replies have room to end"}
    assert {event.outcome for phase in ("baseline", "training") for event in done.attempts(phase)} == {"failed"}
