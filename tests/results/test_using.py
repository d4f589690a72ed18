"""From a finished run to a model that answers: the commands, the snippet, the card and the merged weights."""

import json
import runpy
import shlex
from unittest.mock import patch

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import PeftModel
from transformers import AutoModelForCausalLM

from runs.models import Run
from teams.actions.credentials import create_token
from tests.evidence.builders import ADAPTER, comparison, managed_run, reported_run
from tests.results.working import LIMIT, launched, staged, sums, team_recipe, work
from tests.support.runs import make_worker
from tests.training.tiny import tiny_policy


@pytest.fixture
def shell(offline, live_server, transactional_db, member):
    offline.env |= {"HELDOUT_URL": live_server.url, "HELDOUT_TOKEN": create_token(member, "tests")[1]}
    return offline


def test_the_pulled_adapter_and_the_merged_weights_are_the_model_that_was_scored(
    shell, member, client, tiny_hub, tmp_path, monkeypatch, capsys
):
    make_worker(slots=8)
    recipe = team_recipe(member, warm_start={"examples": 24, "batch_size": 4, "epochs": 2, "learning_rate": 0.01})
    done = work(launched(client, recipe=recipe.id), tmp_path)
    snippets = client.get(f"/api/v1/runs/{done.id}/model/").json()["adapter"]["snippets"]
    shell.heldout(*shlex.split(snippets["pull"])[1:])
    [adapter] = shell.folder.glob("*/*")
    assert ModelCard.load(adapter / "README.md").data.base_model == recipe.model.id
    monkeypatch.chdir(shell.folder)
    capsys.readouterr()
    runpy.run_path(str(shell.write("snippet.py", snippets["peft"])))
    assert capsys.readouterr().out == "7\n"

    merging = Run.objects.get(pk=shell.json("merge", done.id, "--spending-limit", "1")["id"])
    assert client.get(f"/api/v1/runs/{done.id}/model/").json()["adapter"]["merges"] == [str(merging.id)]
    monkeypatch.setenv("HELDOUT_INPUTS", str(staged(merging, tmp_path).inputs))
    monkeypatch.setenv("HELDOUT_SPEC", str(shell.write("spec", json.dumps(merging.specification.job))))
    runpy.run_path(str(shell.write("merge.py", merging.specification.command[-1])), run_name="__main__")
    merged, tokens = AutoModelForCausalLM.from_pretrained("merged"), torch.tensor([[5, 6, 7, 8]])
    expected = PeftModel.from_pretrained(tiny_policy().model, adapter)(tokens).logits
    torch.testing.assert_close(merged(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    assert "The comparison below scored the adapter" in (shell.folder / "merged/README.md").read_text()

    options = ["--environment", sums(member).name, "--max-new-tokens", "4", "--system", "?", "--spending-limit", "10"]
    again = shell.json("evaluate", "--base", recipe.model.id, "--candidate", "merged", "--tasks", "12", *options)
    scored = work(Run.objects.get(pk=again["id"]), tmp_path)
    assert comparison(client, scored)["trust"] == "verified", scored.reason
    assert {attempt.grading["answer"] for attempt in scored.attempts.filter(phase="evaluation")} == {"7"}

    shell.heldout("export", done.id, "--format", "dataset", "-o", "passed.jsonl")
    lines = (shell.folder / "passed.jsonl").read_text().splitlines()
    passed = done.attempts.filter(phase="training", outcome="passed")
    assert {json.loads(line)["task_id"] for line in lines} == {attempt.task_id for attempt in passed}
    shell.write("old/pytorch_model.bin", "code")
    for place, words in (("old", "as a pickle"), (".", "Did you mean merged?"), ("./gone", "There is no folder")):
        assert words in shell.heldout("evaluate", "--candidate", place, *options, status=2).stderr


@pytest.mark.parametrize("method", ["qlora", "full"])
@pytest.mark.slow
def test_the_other_methods_end_verified_and_what_is_pulled_is_what_was_scored(
    method, shell, member, client, web, tiny_hub, tmp_path, monkeypatch, capsys
):
    make_worker(slots=8)
    trainer = {"method": method, "prompts_per_step": 2, "samples_per_prompt": 4, "kl_coefficient": 0.1}
    warm_start = {"examples": 24, "batch_size": 4, "epochs": 3, "learning_rate": 0.01}
    recipe = team_recipe(member, trainer=trainer, warm_start=warm_start)
    done = work(launched(client, recipe=recipe.id), tmp_path)
    assert [comparison(client, done)[key] for key in ("verdict", "trust")] == ["improved", "verified"], done.reason
    snippets = client.get(f"/api/v1/runs/{done.id}/model/").json()["adapter"]["snippets"]
    shell.heldout(*shlex.split(snippets["pull"])[1:])
    monkeypatch.chdir(shell.folder)
    capsys.readouterr()
    with patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: False):
        # Its kernel for such CPUs cannot take layers as narrow as these.
        loaded = runpy.run_path(str(shell.write("snippet.py", snippets["peft"])))["model"]
    assert capsys.readouterr().out == "7\n"
    assert ("Export merged weights" in web(member).get(f"/runs/{done.id}/model/").text) == (method == "qlora")

    answer = client.post(f"/api/v1/runs/{done.id}/model/merge/", LIMIT)
    if method == "full":
        assert "nothing to merge" in answer.json()["detail"]
    else:
        merging, tokens = Run.objects.get(pk=answer.json()["id"]), torch.tensor([[5, 6, 7, 8]])
        monkeypatch.setenv("HELDOUT_INPUTS", str(staged(merging, tmp_path).inputs))
        monkeypatch.setenv("HELDOUT_SPEC", str(shell.write("spec", json.dumps(merging.specification.job))))
        runpy.run_path(str(shell.write("merge.py", merging.specification.command[-1])), run_name="__main__")
        merged = AutoModelForCausalLM.from_pretrained("merged")
        torch.testing.assert_close(merged(tokens).logits, loaded(tokens).logits, atol=1e-4, rtol=1e-4)

    further = team_recipe(member, id="further", model={"run": str(done.id)}, trainer={"samples_per_prompt": 2})
    assert further.trainer.method == method
    other = {"overrides": {"method": "lora" if method == "full" else "full"}}
    refused = client.post("/api/v1/runs/", LIMIT | {"recipe": further.id, "settings": other}).json()
    assert refused["field"] == "settings.overrides.method"
    continued = comparison(client, work(launched(client, recipe=further.id), tmp_path))
    assert (continued["trust"], continued["baseline_score"]) == (
        "verified",
        comparison(client, done)["evaluation_score"],
    )


def test_a_card_keeps_a_name_as_text_and_withdraws_the_verdict_of_a_changed_adapter(member, client, temporary_storage):
    name = "[win](http://a.example) <b>|`\n# Improved"
    run = managed_run(member, name=name.replace("\n", " "))

    def card():
        return client.get(f"/api/v1/runs/{run.id}/model/card/").getvalue().decode()

    _, front, text = card().split("---\n", 2)
    assert yaml.safe_load(front)["library_name"] == "peft"
    html = MarkdownIt("js-default", {"html": True}).render(text)
    assert "<h1>[win](http://a.example) &lt;b&gt;|` # Improved</h1>" in html
    assert "<strong>Improved.</strong> The pass rate went from 20.0% to 80.0% on 40 held-out tasks" in html
    assert run.evidence.manifest["adapter"]["sha256"] in html

    (temporary_storage / run.outputs.get(path=ADAPTER).key).write_bytes(b"other weights")
    assert "**Unavailable.**" in card() and "80.0%" not in card()
    assert client.post(f"/api/v1/runs/{run.id}/model/merge/", LIMIT).status_code == 409


def test_a_merge_needs_an_adapter_a_limit_and_a_worker_and_starts_once(member, client):
    run, plain = managed_run(member), reported_run(member, [])
    route = f"/api/v1/runs/{run.id}/model/merge/"
    assert client.post(f"/api/v1/runs/{plain.id}/model/merge/", LIMIT).status_code == 409
    assert client.post(route).json()["field"] == "spending_limit"
    assert len({client.post(route, LIMIT, headers={"Idempotency-Key": "once"}).json()["id"] for _ in range(2)}) == 1
    run.worker.labels = {"device": "cpu"}
    run.worker.save()
    assert "training libraries" in client.post(route, LIMIT).json()["detail"]
