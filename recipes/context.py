"""How many tokens a recipe's model can read, from its configuration and without loading it."""

import json
from functools import lru_cache
from pathlib import Path

from django.conf import settings

from environments.hub import team_token
from recipes.definition import Recipe
from teams.models import Team

CONFIGURATION = "config.json"


def context_of(recipe: Recipe) -> int | None:
    """None if it cannot be read from here."""
    model = recipe.model
    try:
        if model.folder:
            return _context_in(Path(settings.INPUT_FOLDERS[model.folder], CONFIGURATION))
        token = team_token(Team.objects.get(pk=recipe.team)) if model.gated and recipe.team else None
        return _on_the_hub(model.id, model.revision, token) if model.revision else None
    except Exception:  # The hub's client passes on the errors of its HTTP library.
        return None


@lru_cache
def _on_the_hub(hub_id: str, revision: str, token: str | None) -> int:
    from huggingface_hub import hf_hub_download

    return _context_in(Path(hf_hub_download(hub_id, CONFIGURATION, revision=revision, token=token or False)))


def _context_in(path: Path) -> int:
    configuration = json.loads(path.read_bytes())
    return int(configuration.get("text_config", configuration)["max_position_embeddings"])
