"""Pushes a run's model, card and evidence to the Hugging Face Hub. The console never sees the user's token."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from heldout.errors import HeldoutError

# Beside the pushed ones, any of these would change which weights transformers loads.
_OTHER_MODEL = re.compile(r"(adapter_)?config\.json|[^/]*\.safetensors(\.index\.json)?")


def push(repo: str, public: bool, fetch: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """`fetch` fills a folder, and says what with. All of it goes in one commit, so no card describes other weights."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise HeldoutError("Pushing needs the Hub's own client: pip install huggingface_hub") from None
    if not (token := hub.get_token()):
        raise HeldoutError("Pushing needs your own token with write access. Set HF_TOKEN, or run `hf auth login`.")
    with TemporaryDirectory(prefix="heldout-push-") as scratch:
        # First, so that a run which cannot be pushed leaves no empty repository.
        about, api = fetch(Path(scratch)), hub.HfApi(token=token)
        files = {path.name: path for path in sorted(Path(scratch).iterdir())}
        try:
            url = api.create_repo(repo, private=not public, exist_ok=True)
            # That leaves an existing repository as visible as it was.
            found = api.model_info(repo)
            _require_a_fit(repo, found, public, set(files))
            added = [hub.CommitOperationAdd(name, path) for name, path in files.items()]
            commit = api.create_commit(repo, added, commit_message=f"Add run {about['run']}", parent_commit=found.sha)
        except HeldoutError:
            raise
        except Exception as error:  # The library passes on those of its HTTP client and of its uploader.
            cause = " ".join(f"{error} {error.__cause__ or ''}".replace(token, "[secret]").split())[:500]
            raise HeldoutError(f"The push to {repo} at {api.endpoint} failed: {cause}") from None
    return {**about, "url": str(url), "private": not public, "commit": commit.oid, "files": list(files)}


def _require_a_fit(repo: str, found: Any, public: bool, names: set[str]) -> None:
    if not public and not found.private:
        raise HeldoutError(f"{repo} exists and is public, so nothing was pushed. Pass --public, or use another name.")
    if public and found.private:
        raise HeldoutError(
            f"{repo} exists and is private, so nothing was pushed: opening it would publish its history too. "
            "Leave --public out, or use another name."
        )
    held = {each.rfilename for each in found.siblings or ()}
    if others := sorted(filter(_OTHER_MODEL.fullmatch, held - names)):
        raise HeldoutError(f"{repo} holds {others[0]} of another model, so nothing was pushed. Use another name.")
