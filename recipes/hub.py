"""Pins a model on the hub to a commit, and reads a model's configuration and chat template without loading it.

The hub gets the team's token, never the operator's.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.files.storage import default_storage

from environments.hub import TIMEOUT_SECONDS, about_access, team_token
from recipes.compile import ADAPTER_CONFIG, MODEL_CONFIG
from recipes.definition import THINKING_SWITCH, Model, all_recipes
from recipes.memory import Shape
from recipes.modalities import Modality, cannot_take, modalities_of
from runs.protocol.spec import StoredFile
from teams.models import Team
from teams.refusals import Conflict, Refused

MAX_FILE_BYTES = 4 * 2**20
MAX_TOKENIZER_BYTES = 64 * 2**20
# Some models open their thoughts themselves, and then only the name shows it.
_REASONING_MODEL_NAME = re.compile(r"think|reason|qwq|magistral|\br1\b", re.IGNORECASE)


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
        found = HfApi(token=token or False).model_info(hub_id, revision=revision, timeout=TIMEOUT_SECONDS)
        if found.gated:
            # Anyone may read a gated model's description, so only a file shows whether the team has access.
            file = hf_hub_url(hub_id, "config.json", revision=found.sha)
            get_hf_file_metadata(file, token=token or False, timeout=TIMEOUT_SECONDS)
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


@dataclass(frozen=True)
class ModelFacts:
    """A field is None if it cannot be read from here, as for a folder that only a worker has."""

    name: str
    context: int | None = None
    parameters: int | None = None
    template: str | None = None
    shape: Shape | None = None
    modalities: tuple[Modality, ...] | None = None

    def why_not_for(self, media: Iterable[str]) -> str | None:
        """Why it cannot be given tasks with these media. Where that is not known here, the job refuses them."""
        lacking = [] if self.modalities is None else [kind for kind in media if kind not in self.modalities]
        return cannot_take(self.name, lacking[0]) if lacking else None

    @property
    def thinking_off(self) -> dict[str, Any]:
        """The template's options that turn thinking off. A template with no such option ignores it."""
        return {THINKING_SWITCH: False} if self.template is None or THINKING_SWITCH in self.template else {}

    def thinks(self, options: Mapping[str, Any]) -> bool:
        """Whether its replies may begin with thoughts, under these options of its template."""
        template = self.template or ""
        if THINKING_SWITCH in template:
            return options.get(THINKING_SWITCH) is not False
        opens_thoughts = "<think>" in template.rpartition("add_generation_prompt")[2]
        asked = options.get(THINKING_SWITCH) or options.get("thinking")
        return bool(
            asked or opens_thoughts or "reasoning_effort" in template or _REASONING_MODEL_NAME.search(self.name)
        )


def facts_of(model: Model, team_id: UUID | str | None, stored: Sequence[StoredFile] = ()) -> ModelFacts:
    """`stored` are the files of a model that was uploaded, or that a run made."""
    token = team_token(Team.objects.get(pk=team_id)) if model.gated and team_id else None
    read = partial(_read, model, token, stored)
    try:
        whole = json.loads(read(MODEL_CONFIG))
        configuration = whole.get("text_config", whole)
        context = int(configuration.get("max_position_embeddings") or 0)
        sizes, template = _parameters(configuration), _template(read)
        return ModelFacts(model.id, context or None, sizes, template, Shape.of(whole), modalities_of(whole))
    except Exception:  # The files may hold anything, and the hub's client passes on the errors of its HTTP library.
        return ModelFacts(model.id)


def vocabulary_of(model: Model, team_id: UUID) -> dict[str, int] | None:
    """The number of each token. None if that cannot be read from here."""
    token = team_token(Team.objects.get(pk=team_id)) if model.gated else None
    try:
        # These files are too large to cache.
        fetch = partial(_fetch.__wrapped__, most=MAX_TOKENIZER_BYTES)
        tokenizer = json.loads(_read(model, token, (), "tokenizer.json", fetch))
        listed = tokenizer["model"]["vocab"]
        numbers = listed if isinstance(listed, dict) else {piece: number for number, (piece, _) in enumerate(listed)}
        return numbers | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    except Exception:  # As in `facts_of`.
        return None


def adapter_config(model: Model, team_id: UUID, stored: Sequence[StoredFile]) -> dict[str, Any] | None:
    """None for a whole model, and for a folder that only a worker has."""
    if model.folder and model.folder not in settings.INPUT_FOLDERS:
        return None
    token = team_token(Team.objects.get(pk=team_id)) if model.gated else None
    try:
        content = _read(model, token, stored, ADAPTER_CONFIG)
        return dict(json.loads(content)) if content else None
    except Exception as error:  # As in `facts_of`.
        raise Refused(f"The {ADAPTER_CONFIG} of {model.id} could not be read ({type(error).__name__}).") from None


def _parameters(configuration: dict[str, Any]) -> int | None:
    """Roughly, and as if it had one expert."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    width, inner, layers, vocabulary = sizes = [configuration.get(name) for name in names]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    return layers * width * (3 * width + 3 * inner) + vocabulary * width  # type: ignore[operator]


def _template(read: Callable[[str], bytes]) -> str:
    """Empty for a base model."""
    listed = json.loads(read("tokenizer_config.json") or "{}").get("chat_template")
    return str(listed or read("chat_template.jinja").decode())


def _read(
    model: Model, token: str | None, stored: Sequence[StoredFile], name: str, fetch: Callable[..., bytes] | None = None
) -> bytes:
    """Empty if the model has no such file."""
    if model.folder:
        path = Path(settings.INPUT_FOLDERS[model.folder], name)
        return path.read_bytes() if path.is_file() else b""
    if model.revision is None:
        key = next((file.key for file in stored if file.path == name), None)
        if key is None:
            return b""
        with default_storage.open(key) as file:
            return file.read(MAX_FILE_BYTES)
    # Imported here, because it would add a third of a second to every start.
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(model.id, name, revision=model.revision)
    return (
        Path(cached).read_bytes()
        if isinstance(cached, str)
        else (fetch or _fetch)(model.id, model.revision, token, name)
    )


@lru_cache(32)
def _fetch(hub_id: str, revision: str, token: str | None, name: str, most: int = MAX_FILE_BYTES) -> bytes:
    """With one request. `hf_hub_download` would keep a page waiting while it tried a hub that is down again."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    headers = build_hf_headers(token=token or False) | {"Range": f"bytes=0-{most}"}
    url = hf_hub_url(hub_id, name, revision=revision)
    response = get_session().get(url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True)
    return b"" if response.status_code == 404 else response.raise_for_status().content
