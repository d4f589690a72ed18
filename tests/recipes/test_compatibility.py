"""What a released version stored or signed still reads back to the same digests."""

import json
import zipfile
from pathlib import Path

from recipes.compile import JobRequest
from recipes.definition import find_recipe

RELEASED = {
    "arithmetic-135m": "0675ceeb6a829ee5eaa910004221fbc6b6c7345923d0ea312873d91d4f7944ec",
    "arithmetic-360m": "2b02f78c7ed55e8649aab00659b94b24f9b9f9400692d8dd18c1f316fe830e9b",
    "long-sums-0.6b": "11c541868c4c2d33df00da7bcb63a58163816679f64ac8685bf1c3b1adb7ea0c",
    "long-sums-1.7b": "bf18ca7ee1d86372814a8d8ea61783a2b698a2cb84d8dc48d4cbbeb361f53c57",
    "mental-sums-4b": "cdbcd64435d825f54b8c4a25650362ca26e234ca3c7a29e35a64a0a2e9d2b833",
}


def test_the_shipped_recipes_keep_their_digests():
    recipes = {name: find_recipe(name) for name in RELEASED}
    # The quickstart has since been given these two settings.
    quickstart = recipes["arithmetic-135m"]
    trainer = quickstart.trainer.overridden({"lr_scheduler_type": "constant", "skip_steps_without_contrast": False})
    recipes[quickstart.id] = quickstart.model_copy(update={"trainer": trainer})
    assert {name: recipe.digest for name, recipe in recipes.items()} == RELEASED


def test_a_stored_job_request_reads_back_unchanged():
    with zipfile.ZipFile(Path(__file__).parent.parent / "fixtures/bundle-v1.zip") as bundle:
        name = next(name for name in bundle.namelist() if name.endswith("data/provenance.json"))
        stored = json.loads(bundle.read(name))["specification"]["job"]
    request = JobRequest.model_validate(stored)
    assert request.model_dump(mode="json") == stored
    assert request.recipe.digest == RELEASED["arithmetic-135m"]
