import json
import subprocess
import sys

from environments.adapters.registry import FOLDER
from environments.catalog import all_entries
from environments.catalog.entries import labels
from recipes.definition import all_recipes
from recipes.queries.catalog import entry_of


def test_the_examples_are_what_the_library_generates_for_every_family(tmp_path):
    fresh = tmp_path / "generated.json"
    subprocess.run([sys.executable, "-m", "environments.adapters.reasoning_gym.examples", fresh], check=True)
    generated = json.loads(fresh.read_text("utf-8"))
    assert generated == json.loads((FOLDER / "reasoning_gym" / "generated.json").read_bytes()), (
        "Run python -m environments.adapters.reasoning_gym.examples"
    )
    assert set(generated) == {entry.id for entry in all_entries() if entry.project.id == "reasoning-gym"}
    assert set(generated) == {entry.id for entry in all_entries() if entry.example.kind == "generated"}


def test_entries_use_every_label_and_no_other():
    used = {
        "task": {entry.task for entry in all_entries()},
        "category": {entry.category for entry in all_entries()},
        "goal": {goal for entry in all_entries() for goal in entry.goals},
        "project": {entry.project.id for entry in all_entries()},
    }
    assert used == {facet: set(values) for facet, values in labels().items()}


def test_every_recipe_has_its_environment_in_the_catalog():
    assert all(entry_of(recipe) for recipe in all_recipes())


def test_reading_the_catalog_runs_no_environment_code():
    program = "import sys, environments.catalog as c; c.all_entries(); sys.exit('reasoning_gym' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
