"""Checkpoints that other programs trained, scored against their base by the real job on a tiny model."""

import io
import json

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from runs.actions.storage import store_upload
from tests.evidence.builders import comparison, exported, reported_run
from tests.results.working import LIMIT, launched, sevens, sums, work
from tests.support.runs import QUICKSTART, completion, make_worker
from tests.training.tiny import tiny_policy

pytestmark = pytest.mark.usefixtures("tiny_hub")

SETTINGS = {"tasks": 6, "system": "?", "max_new_tokens": 4}
ADAPTERS = {
    "lora": LoraConfig(r=2, target_modules="all-linear"),
    "dora": LoraConfig(r=2, target_modules=["q_proj", "v_proj"], use_dora=True, modules_to_save=["lm_head"]),
    "ia3": IA3Config(task_type="CAUSAL_LM"),
}
NAMES = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}


@pytest.fixture(autouse=True)
def worker(member):
    sums(member)
    return make_worker(slots=8)


def trained(kind, folder):
    policy = tiny_policy()
    model = get_peft_model(policy.model, ADAPTERS[kind]) if kind in ADAPTERS else policy.model
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="30KB")
    if kind == "whole":
        policy.tokenizer.save_pretrained(folder)
    return model.eval(), policy


def uploaded(member, folder):
    return {
        "uploads": [str(store_upload(member, path.name, io.BytesIO(path.read_bytes())).id) for path in folder.iterdir()]
    }


def evaluated(client, member, folder):
    return work(
        launched(client, candidate=uploaded(member, folder), environment="sums", settings=SETTINGS), folder.parent
    )


def greedy(model, policy, messages):
    inputs = policy.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(inputs["input_ids"], max_new_tokens=4, do_sample=False)
    return policy.tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "sampler"), [("lora", "tree"), ("dora", "generate"), ("ia3", "generate"), ("whole", "tree")]
)
def test_each_side_gives_its_own_models_replies_and_the_verdict_says_what_was_not_checked(
    kind, sampler, member, client, web, tmp_path, verify
):
    model, policy = trained(kind, tmp_path / "checkpoint")
    done = evaluated(client, member, tmp_path / "checkpoint")
    found = comparison(client, done)
    assert (found["trust"], found["pairs"]) == ("verified", 6), (done.reason, found)
    assert done.evidence.manifest["provenance"]["sampler"] == sampler
    for phase, scored in (("baseline", tiny_policy().model), ("evaluation", model)):
        traces = [attempt.trace.content for attempt in done.attempts.filter(phase=phase)]
        assert [trace["output"] for trace in traces] == [
            greedy(scored, policy, trace["messages"][:2]) for trace in traces
        ]
    assert "training_data_unchecked" in found["warning_codes"] and "outputs_unchanged" not in found["warning_codes"]
    assert {check["name"]: check["result"] for check in found["checks"]}["No held-out task was trained on"] == "skipped"
    for page in ("", "comparison/", "report/"):
        assert "training data was not checked for leaks" in web(member).get(f"/runs/{done.id}/{page}").text
    between = client.get(f"/api/v1/runs/{done.id}/compare/?with={done.id}").json()["comparison"]
    assert "not checked for leaks" in between["warnings"][0]
    checked = verify(exported(client, done))
    assert checked.status == 0 and "not checked for leaks" in " ".join(checked.findings["not_checked"])


def test_a_checkpoint_that_a_run_here_trained_on_these_tasks_gets_no_verdict_even_once_that_run_is_deleted(
    member, client, tmp_path, verify
):
    folder = tmp_path / "checkpoint"
    trained("lora", folder)
    events = [completion("training", f"train-{number}", input=f"{number}  + 1 =") for number in range(80)]
    trainer = reported_run(member, events, outputs={path.name: path.read_bytes() for path in folder.iterdir()})
    assert client.delete(f"/api/v1/runs/{trainer.id}/").status_code == 204
    done = evaluated(client, member, folder)
    found = comparison(client, done)
    assert (found["verdict"], found["reason"], found["trust"]) == ("unavailable", "held_out_leak", None)
    assert f"run {trainer.id}, which trained on 6 held-out tasks" in found["detail"]
    assert verify(exported(client, done)).findings["comparison"]["reason"] == "held_out_leak"


def renamed_layers(folder):
    path = folder / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): weight for name, weight in load_file(path).items()}, path)


def own_code(folder):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('It ran.')")


def another_vocabulary(folder):
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"?"', '"!"'))


@pytest.mark.filterwarnings("ignore:.*Found missing adapter keys")
@pytest.mark.parametrize(
    ("kind", "spoil", "words"),
    [
        ("lora", renamed_layers, "does not fit the model"),
        ("lora", lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"half"), "could not be loaded"),
        ("whole", lambda folder: min(folder.glob("*.safetensors")).unlink(), "lacks model-00001"),
        ("whole", own_code, "Heldout never runs"),
        ("whole", another_vocabulary, "another vocabulary"),
    ],
)
def test_a_checkpoint_that_cannot_be_scored_fairly_fails_with_its_cause(kind, spoil, words, member, client, tmp_path):
    trained(kind, tmp_path / "checkpoint")
    spoil(tmp_path / "checkpoint")
    done = evaluated(client, member, tmp_path / "checkpoint")
    assert (done.status, comparison(client, done)["verdict"]) == ("failed", "unavailable")
    assert words in done.reason
    for action in ("resume", "reproduce"):
        assert client.post(f"/api/v1/runs/{done.id}/{action}/", LIMIT).status_code == 409


def test_tasks_that_a_constant_answer_passes_give_no_verdict(member, client, tmp_path):
    trained("lora", tmp_path / "checkpoint")
    run = launched(client, candidate=uploaded(member, tmp_path / "checkpoint"), environment=sevens(member).name)
    assert "grading cannot be trusted" in work(run, tmp_path).reason


def test_a_launch_finds_the_last_checkpoint_or_says_what_is_wrong(member, outsider, client):
    folders = {f"{folder}/{name}": content for folder in ("out", "out/step-1") for name, content in NAMES.items()}
    pickled = {"old/config.json": b"{}", "old/pytorch_model.bin": b"code", "out/optimizer.pt": b"large"}
    run, theirs = str(reported_run(member, [], outputs=folders | pickled).id), str(reported_run(outsider, []).id)
    body = {"candidate": {"run": run}, "environment": QUICKSTART}
    for environment in (QUICKSTART, "reasoning-gym.chain_sum", "reasoning-gym.leg_counting", "sums"):
        spec = launched(client, **body | {"environment": environment}).specification
        assert [file.path for file in spec.inputs[-1].files] == list(NAMES)
        assert spec.job["candidate"]["id"].endswith("/out")
    refusals = [
        ({"candidate": {"run": run, "path": "old/"}}, "candidate", "as a pickle"),
        ({"candidate": {"run": run, "path": "nowhere"}}, "candidate.path", "Its checkpoints are out, out/step-1."),
        ({"candidate": {"run": theirs}}, "candidate.run", "has no run"),
        ({"candidate": {"uploads": [theirs]}}, "candidate.uploads", "has no upload"),
        ({"candidate": {"run": run, "id": "a/b"}}, "candidate", "needs one of"),
        ({"base": {"run": run}}, "base", "is an adapter"),
        ({"environment": "officeqa"}, "environment", "has no recipe here"),
        ({"environment": "sumz"}, "environment", "There is no recipe, task set or catalog entry"),
        ({"environment": "sums", "settings": {"tasks": 81}}, "settings.tasks", "fewer than 81"),
    ]
    for change, field, words in refusals:
        problem = client.post("/api/v1/runs/", LIMIT | body | change).json()
        assert problem["field"] == field and words in problem["detail"], problem
