import pytest
import torch
from huggingface_hub import constants

from recipes.definition import find_recipe
from tests.support.adapters import install_adapter
from tests.training.guessing import SOURCE
from tests.training.tiny import CPU, tiny_policy
from training import phases
from training.download import download_model


@pytest.fixture(scope="session")
def real_model_folder():
    return download_model(find_recipe("arithmetic-135m").model)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Small operations run slower on two threads, and far slower when something else wants a core."""
    monkeypatch.setenv("HELDOUT_THREADS", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    torch.set_num_threads(1)


@pytest.fixture
def guessing(tmp_path, monkeypatch):
    install_adapter(tmp_path, monkeypatch, "guessing", SOURCE)


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    """A worker with no connection and nothing in its model cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def tiny_hub(empty_hub, monkeypatch):
    """The same worker, with a tiny model cached under the quickstart's name. Returns the model's folder."""
    # The tests' tolerances are float32's, and a job would take bfloat16 or a GPU on a machine that has one.
    monkeypatch.setattr(phases, "claim_hardware", lambda: CPU)
    model, policy = find_recipe("arithmetic-135m").model, tiny_policy()
    folder = empty_hub / f"models--{model.id.replace('/', '--')}" / "snapshots" / model.revision
    policy.model.save_pretrained(folder)
    policy.tokenizer.save_pretrained(folder)
    return folder
