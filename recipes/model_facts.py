"""What a model's configuration and chat template say about it. The model is not loaded, and the template not run."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.files.storage import default_storage

from environments.hub import PATIENCE_SECONDS, team_token
from recipes.candidate import MODEL_CONFIG
from recipes.definition import Model
from runs.protocol.spec import StoredFile
from teams.models import Team

MAX_FILE_BYTES = 4 * 2**20
THINKING_SWITCH = "enable_thinking"
# Some models open their thoughts themselves, and then only the name shows it.
_NAME_OF_A_THINKER = re.compile(r"think|reason|qwq|magistral|\br1\b", re.IGNORECASE)


@dataclass(frozen=True)
class ModelFacts:
    """None is what cannot be read from here, as for a folder that only a worker has."""

    name: str
    context: int | None = None
    parameters: int | None = None
    template: str | None = None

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
        return bool(asked or opens_thoughts or "reasoning_effort" in template or _NAME_OF_A_THINKER.search(self.name))


def facts_of(model: Model, team_id: UUID | str | None, stored: Sequence[StoredFile] = ()) -> ModelFacts:
    """`stored` are the files of a model that was uploaded, or that a run made."""
    token = team_token(Team.objects.get(pk=team_id)) if model.gated and team_id else None
    read = partial(_read, model, token, stored)
    try:
        whole = json.loads(read(MODEL_CONFIG))
        configuration = whole.get("text_config", whole)
        context = int(configuration.get("max_position_embeddings") or 0)
        return ModelFacts(model.id, context or None, _parameters(configuration), _template(read))
    except Exception:  # The files may hold anything, and the hub's client passes on the errors of its HTTP library.
        return ModelFacts(model.id)


def _parameters(configuration: dict[str, Any]) -> int | None:
    """Roughly, and as if it had one expert."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    width, inner, layers, vocabulary = sizes = [configuration.get(name) for name in names]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    return layers * width * (3 * width + 3 * inner) + vocabulary * width  # type: ignore[operator]


def _template(read: Callable[[str], bytes]) -> str | None:
    listed = json.loads(read("tokenizer_config.json") or "{}").get("chat_template")
    return str(listed or read("chat_template.jinja").decode()) or None


def _read(model: Model, token: str | None, stored: Sequence[StoredFile], name: str) -> bytes:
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
    return Path(cached).read_bytes() if isinstance(cached, str) else _fetch(model.id, model.revision, token, name)


@lru_cache(32)
def _fetch(hub_id: str, revision: str, token: str | None, name: str) -> bytes:
    """With one request. `hf_hub_download` would keep a page waiting while it tried a hub that is down again."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    headers = build_hf_headers(token=token or False) | {"Range": f"bytes=0-{MAX_FILE_BYTES}"}
    url = hf_hub_url(hub_id, name, revision=revision)
    response = get_session().get(url, headers=headers, timeout=PATIENCE_SECONDS, follow_redirects=True)
    return b"" if response.status_code == 404 else response.raise_for_status().content
