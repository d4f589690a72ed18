"""Turns a model's name on the hub into a commit, with the team's token and never the operator's."""

import re

from environments.hub import PATIENCE_SECONDS, about_access, team_token
from recipes.candidate import ADAPTER_CONFIG
from recipes.definition import Model, all_recipes
from teams.models import Team
from teams.refusals import Conflict, Refused


def pinned_model(
    team: Team, hub_id: str, revision: str | None = None, field: str = "model.id", *, whole: bool = True
) -> Model:
    """`revision` is a branch, tag or commit. Workers share one cache, so this is where access is checked."""
    hub_id = re.sub(r"^https://(?:huggingface|hf)\.co/", "", hub_id.strip()).strip("/")
    for recipe in all_recipes():
        if recipe.model.id == hub_id and revision in (None, recipe.model.revision):
            return recipe.model
    token = team_token(team)
    # Imported here, because it would add a third of a second to every start.
    from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url

    try:
        found = HfApi(token=token or False).model_info(hub_id, revision=revision, timeout=PATIENCE_SECONDS)
        if found.gated:
            # Anyone may read a gated model's description, so only a file shows whether the team has access.
            file = hf_hub_url(hub_id, "config.json", revision=found.sha)
            get_hf_file_metadata(file, token=token or False, timeout=PATIENCE_SECONDS)
    except errors.HFValidationError:
        raise Refused(f"{hub_id!r} is not a model's id. Write it like Qwen/Qwen3-0.6B.", field) from None
    except errors.GatedRepoError:
        raise Refused(f"{hub_id} is gated. Accept its terms on the hub. {about_access(token)}", field) from None
    except errors.RepositoryNotFoundError:
        raise Refused(f"The hub has no model {hub_id}, or it is private. {about_access(token)}", field) from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{hub_id} has no branch, tag or commit {revision!r}.", field) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        sentence = f"The model hub gave no answer about {hub_id} ({type(error).__name__})."
        raise Conflict(f"{sentence} Try again, or use a model in one of the operator's folders.", field) from None
    _check_files(hub_id, [file.rfilename for file in found.siblings or []], field, whole)
    return Model(id=hub_id, revision=found.sha, gated=bool(found.gated or found.private))


def _check_files(hub_id: str, names: list[str], field: str, whole: bool) -> None:
    if whole and ADAPTER_CONFIG in names:
        raise Refused(f"{hub_id} is an adapter. Give the model that it was trained on.", field)
    if not any(re.fullmatch(r"[^/]+\.safetensors", name) for name in names):
        raise Refused(f"{hub_id} has no safetensors weights. Other formats can hold code, and are not loaded.", field)
