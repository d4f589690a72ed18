"""The hub is real once. A small server of ours stands in for its gated models."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from recipes.definition import Model
from runs.models import Run
from teams.actions.secrets import set_secret
from tests.building.own import saved
from training.download import download_model
from training.workspace import JobFailure

COMMIT, TOKEN = "ab" * 20, "hf_the_teams_own"
FILES = {"lab/gated": "model.safetensors", "lab/pickled": "pytorch_model.bin", "lab/lora": "adapter_config.json"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if name not in FILES:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound" if "revision" in name else "RepoNotFound"})
        about = {"id": name, "sha": COMMIT, "gated": "gated" in name and "manual"}
        return self._answer(200, {}, json.dumps(about | {"siblings": [{"rfilename": FILES[name]}]}).encode())

    def do_HEAD(self):
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        self._answer(200 if allowed else 401, {"ETag": "e"} if allowed else {"X-Error-Code": "GatedRepo"})

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.tokens, url = [], f"http://127.0.0.1:{server.server_address[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_a_branch_on_the_real_hub_is_saved_as_a_commit(client):
    model = saved(client, model={"id": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "main"})["model"]
    assert re.fullmatch("[0-9a-f]{40}", model["revision"])


def test_a_gated_model_needs_the_teams_token_and_never_takes_the_operators(client, member, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "secret HF_TOKEN" in saved(client, 400, model={"id": "lab/gated"})["detail"]
    assert hub.tokens == [None]
    set_secret(member, "HF_TOKEN", TOKEN)
    assert saved(client, model={"id": "lab/gated"})["model"] == {"id": "lab/gated", "revision": COMMIT, "gated": True}
    qualifying = client.post("/api/v1/recipes/sums/qualify/").json()
    assert Run.objects.get(pk=qualifying["id"]).specification.secrets == ["HF_TOKEN"]


def test_a_job_downloads_with_the_teams_token_or_with_none(hub, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("hf_the_operators")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for token in (None, TOKEN):
        hub.tokens.clear()
        with pytest.raises(JobFailure):
            download_model(Model(id="lab/absent", revision=COMMIT), token)
        assert set(hub.tokens) == {token and f"Bearer {token}"}


def test_what_the_hub_lacks_is_named(client, hub):
    for model, words in [
        ({"id": "lab/pickled"}, "no safetensors"),
        ({"id": "lab/lora"}, "is an adapter"),
        ({"id": "lab/absent"}, "no model lab/absent"),
        ({"id": "lab/gated", "revision": "v9"}, "no branch, tag or commit 'v9'"),
        ({"id": "../../api/whoami"}, "not a model's id"),
    ]:
        assert words in saved(client, 400, model=model)["detail"]
