"""What a released version stored or signed still reads back to the same digests."""

import json
import zipfile
from pathlib import Path

from recipes.compile import JobRequest
from recipes.definition import find_recipe

RELEASED = {"arithmetic-135m": "0675ceeb6a829ee5eaa910004221fbc6b6c7345923d0ea312873d91d4f7944ec"}


def test_the_shipped_recipes_keep_their_digests():
    assert {name: find_recipe(name).digest for name in RELEASED} == RELEASED


def test_a_stored_job_request_reads_back_unchanged():
    with zipfile.ZipFile(Path(__file__).parent.parent / "fixtures/bundle-v1.zip") as bundle:
        name = next(name for name in bundle.namelist() if name.endswith("data/provenance.json"))
        stored = json.loads(bundle.read(name))["specification"]["job"]
    request = JobRequest.model_validate(stored)
    assert request.model_dump(mode="json") == stored
    assert request.recipe.digest == RELEASED["arithmetic-135m"]
