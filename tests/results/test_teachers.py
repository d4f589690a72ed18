"""Teachers from a recipe to its verified evidence, by the real job on tiny models."""

import json
import signal
from dataclasses import replace
from decimal import Decimal

import pytest
import torch
from datasets import Dataset
from trl import DistillationConfig, DistillationTrainer

from recipes.definition import Distillation
from recipes.queries.recipes import recipe_of
from runs.models import Run
from runs.protocol.endpoints import ChatFailed, ChatReply, LimitReached
from tests.endpoints.conftest import server
from tests.endpoints.test_live import save_terse_model
from tests.evidence.builders import comparison, exported
from tests.plans.forms import fields_of, text_of
from tests.results.test_warm_start import dataset, forged
from tests.results.working import LIMIT, launched, sevens, team_recipe, work
from tests.support.runs import make_worker
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU, PAD, tiny_policy, tiny_recipe
from training.adapters import lora_config
from training.distillation import Distiller
from training.loop import Steps
from training.rollouts import Row

__all__ = ["server"]
pytestmark = pytest.mark.usefixtures("tiny_hub")

WARM = {"source": "teacher", "examples": 20, "batch_size": 4, "learning_rate": 0.01}
SMALL = {"tasks": 4, "steps": 1}


@pytest.fixture(autouse=True)
def folders(db, settings, tmp_path):
    """`terse` mostly says 7. The other two have other vocabularies."""
    paths = {name: tmp_path / name for name in ("terse", "wider", "renamed")}
    for path in paths.values():
        save_terse_model(path)
    for path, old, new in (
        ("wider/config.json", '"vocab_size": ', '"vocab_size": 1'),
        ("renamed/tokenizer.json", '"+"', '"*"'),
    ):
        (tmp_path / path).write_text((tmp_path / path).read_text().replace(old, new))
    settings.INPUT_FOLDERS = {name: str(path) for name, path in paths.items()}
    make_worker(slots=8, folders=list(paths))
    return paths


def resumed(client, run):
    return Run.objects.get(pk=client.post(f"/api/v1/runs/{run.id}/resume/", LIMIT).json()["id"])


def test_an_endpoints_replies_are_bought_once_and_those_that_pass_are_learnt(
    member, client, web, server, tmp_path, verify, monkeypatch
):
    assert client.post("/api/v1/endpoints/", server.endpoint("big")).status_code == 201
    bought, left = [], [*range(9)]

    def chat(model, request):
        question = request.messages[-1]["content"]
        if question[1] == "3":
            raise ChatFailed("It is down.")
        try:
            left.pop()
        except IndexError:
            # As the supervisor does, before the job hears why.
            signal.raise_signal(signal.SIGTERM)
            raise LimitReached("Nothing is left.") from None
        bought.append(question)
        return ChatReply(text="8" if question[1] in "12" else "7", cost=Decimal("0.01"), prompt_tokens=1)

    monkeypatch.setattr("training.endpoints.chat", chat)
    first = launched(
        client, recipe=team_recipe(member, warm_start=WARM | {"teacher": "endpoint:big"}).id, settings=SMALL
    )
    assert [each.name for each in first.specification.endpoints] == ["big"]
    assert (work(first, tmp_path).status, len(bought)) == ("stopped", 9)
    left += range(100)
    done = work(resumed(client, first), tmp_path)
    found, job = comparison(client, done), done.evidence.manifest
    assert found["trust"] == "verified", (done.reason, found)

    right, wrong = ({each for each in bought if (each[1] in "12") == is_wrong} for is_wrong in (False, True))
    errors = 2 * (20 - len(right | wrong))
    assert wrong and errors and sorted(bought) == sorted([*right, *wrong, *wrong])
    [teacher] = found["teachers"]
    assert (teacher["model"], teacher["served"], teacher["tasks"]) == ("endpoint:big", "big-model", 20)
    counts = {"tried": len(bought) + errors, "errors": errors, "passed": len(right), "kept": len(right)}
    assert teacher["rollouts"] == counts | {"cost": len(bought) / 100, "cost_is_bound": False}
    learnt = {tuple(message["content"] for message in each["messages"]) for each in dataset(client, done)}
    assert learnt == {("?", question, "7") for question in right}
    assert set(job["teachers"]["warm_start"]["task_ids"]).isdisjoint(job["held_out"])
    for page in ("", "comparison/", "report/"):
        assert (
            f"endpoint:big (big-model) made {counts['tried']} attempts"
            in web(member).get(f"/runs/{done.id}/{page}").text
        )

    assert verify(exported(client, done)).findings["comparison"]["teachers"] == [teacher]
    for reason, change in (
        ("held_out_leak", lambda job: job["teachers"]["warm_start"]["task_ids"].append(job["held_out"][0])),
        ("missing_evidence", lambda job: job.pop("teachers")),
        ("evidence_mismatch", lambda job: job["teachers"]["warm_start"].update(model="endpoint:other")),
        ("evidence_mismatch", lambda job: job["teachers"]["warm_start"].update(task_ids=[])),
        ("evidence_mismatch", lambda job: job["teachers"]["warm_start"]["rollouts"].update(kept=1)),
    ):
        assert f"the rows give {reason}" in verify(forged(exported(client, done), change)).text

    monkeypatch.setattr("training.endpoints.chat", lambda *_: ChatReply(text="8"))
    failed = work(launched(client, recipe="warm", settings=SMALL), tmp_path)
    assert "none of 40 attempts by endpoint:big passed" in failed.reason


def test_a_local_teacher_warms_and_is_distilled_and_a_stop_changes_nothing(member, client, web, folders, tmp_path):
    teacher = {"teacher": "folder:terse"}
    recipe = team_recipe(member, warm_start=WARM | teacher | {"examples": 8}, distillation=teacher)
    unbroken, first = (launched(client, recipe=recipe.id, settings=SMALL | {"steps": 3}) for _ in range(2))
    usual = Steps.on_step_end

    def stop(*arguments, **others):
        signal.raise_signal(signal.SIGTERM)
        usual(*arguments, **others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Steps, "on_step_end", stop)
        assert work(first, tmp_path).status == "stopped", first.reason
    (note := folders["terse"] / "note.txt").write_text("Changed.")
    assert "The files of the teacher folder:terse have changed" in work(resumed(client, first), tmp_path).reason
    note.unlink()
    done, wanted = work(resumed(client, first), tmp_path), work(unbroken, tmp_path).evidence.manifest
    found, job = comparison(client, done), done.evidence.manifest
    assert (found["trust"], done.algorithm_label) == ("verified", "SFT, then Distillation"), (done.reason, found)
    assert [stage["kind"] for stage in job["stages"]] == ["supervised", "distillation", "resumed"]
    assert (job["adapter"], job["teachers"]) == (wanted["adapter"], wanted["teachers"])
    assert job["adapter"]["sha256"] != job["warm_start"]["adapter"]["sha256"]
    assert [(each["stage"], each["tasks"]) for each in found["teachers"]] == [("warm_start", 8), ("distillation", 6)]
    page = text_of(web(member).get(f"/runs/{done.id}/comparison/"))
    assert "It was distilled from folder:terse" in page and "GRPO" not in page
    controlled = client.post("/api/v1/runs/", LIMIT | {"recipe": recipe.id, "controls": {"random_rewards": True}})
    assert "learns from no rewards" in controlled.text


@pytest.mark.parametrize(("method", "teacher"), [("lora", "terse"), ("full", "terse"), ("lora", "renamed")])
def test_a_qualification_tries_the_distillation(folders, tmp_path, monkeypatch, method, teacher):
    monkeypatch.setattr("training.phases.claim_hardware", lambda: replace(CPU, dtype=torch.bfloat16))
    (tmp_path / "distillation_teacher").symlink_to(folders[teacher])
    recipe = tiny_recipe(prompts_per_step=1, method=method)
    recipe = recipe.model_copy(update={"distillation": Distillation(teacher=f"folder:{teacher}")})
    done = run(tmp_path / "job", request_for(recipe, qualification=True, steps=2, tasks=2), inputs=tmp_path)
    if teacher == "renamed":
        assert "has another vocabulary" in (done.folder / "failure").read_text()
        return
    names = (
        f"An update changes the {recipe.trainer.weights_folder}",
        "Sampler and trainer agree",
        "The longest sequence fits",
    )
    assert [done.checks()[name] for name in names] == ["passed"] * 3


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_loss_and_gradients_are_the_stock_trainers(folders, tmp_path, monkeypatch, beta):
    rows = [
        Row([5, 6, 7, 8], [9, 1, 4, 4, 11], [1, 1, 0, 0, 1]),
        Row([5, 6], [10, 12, 1], [1, 1, 1]),
        Row([7, 7, 7], [13], [1]),
    ]
    monkeypatch.setattr("training.distillation.micro_batch_tokens", lambda model: 10)
    recipe = tiny_recipe().model_copy(update={"distillation": Distillation(teacher="folder:terse", beta=beta)})
    ours = Distiller(tiny_policy(), recipe, 1, None, 0, tmp_path, folders["terse"])
    policy = tiny_policy()
    stock = DistillationTrainer(
        policy.model,
        str(folders["terse"]),
        DistillationConfig(str(tmp_path), beta=beta, seed=0, use_cpu=True, bf16=False, gradient_checkpointing=False),
        Dataset.from_dict({"prompt": [""]}),
        processing_class=policy.tokenizer,
        peft_config=lora_config(recipe),
    )

    def padded(lists, side):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, PAD, side).to(CPU.device)

    prompts, completions = (
        padded([r.prompt_ids for r in rows], "left"),
        padded([r.completion_ids for r in rows], "right"),
    )
    inputs = {
        "prompt_ids": prompts,
        "completion_ids": completions,
        "tool_mask": padded([r.loss_mask for r in rows], "right"),
    }
    inputs |= {"prompt_mask": (prompts != PAD).long(), "completion_mask": (completions != PAD).long()}
    (wanted := stock.compute_loss(stock.model, inputs)).backward()
    torch.testing.assert_close(ours.add_gradient(rows), wanted.detach())
    gradients = [each.grad for each in stock.model.parameters() if each.requires_grad]
    assert any(each.any() for each in gradients)
    torch.testing.assert_close([each.grad for each in ours.trained], gradients)


@pytest.mark.parametrize(
    ("choices", "sentence"),
    [
        ({"distillation": {"teacher": "folder:wider"}}, "120 tokens against 20"),
        ({"distillation": {"teacher": "folder:renamed"}}, "their tokens differ"),
        ({"distillation": {"teacher": "endpoint:big"}}, "which an endpoint does not give"),
        ({"distillation": {"teacher": "folder:terse"}, "runtime": {"gpus": 2}}, "one GPU"),
        ({"distillation": {"teacher": "folder:terse"}, "trainer": {"max_staleness": 1}}, "on-policy"),
        ({"distillation": {"teacher": "folder:gone"}}, "No worker offers"),
        ({"warm_start": WARM | {"teacher": "endpoint:gone"}}, "no endpoint named"),
        ({"warm_start": WARM}, "needs a teacher"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_when_the_recipe_is_saved(member, client, choices, sentence):
    refused = client.post(
        "/api/v1/recipes/", {"id": "r", "environment": {"task_set": str(sevens(member).id)}} | choices
    )
    assert refused.status_code == 400 and sentence in refused.text, refused.text


def test_the_builder_and_the_file_give_the_same_recipe_again(member, client, web):
    pages, url = web(member), f"/recipes/new/?task_set={sevens(member).id}"
    typed = fields_of(pages.get(url)) | {"warm_start__source": "teacher", "distils": "on"}
    assert list(pages.post(url, typed).context["form"].errors) == ["warm_start__teacher", "distillation__teacher"]
    typed |= {"warm_start__teacher": "HuggingFaceTB/SmolLM2-360M-Instruct", "distillation__teacher": "folder:terse"}
    assert pages.post(url, typed | {"distillation__beta": "0"}).url == "/recipes/sevens@1/"
    recipe = recipe_of(member.team, "sevens")
    assert recipe.warm_start.local_teacher.revision and recipe.distillation.beta == 0
    url = "/recipes/new/?from=sevens"
    assert pages.post(url, fields_of(pages.get(url))).url == "/recipes/sevens@1/"
    file = json.loads(pages.get("/recipes/sevens@1/export/?format=json").text)
    again = client.post("/api/v1/recipes/", file).json()
    assert (again["digest"], again["distillation"]["teacher"]) == (recipe.digest, "folder:terse")
