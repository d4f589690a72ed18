"""What a recipe gets where its builder said nothing. The tasks are made up."""

import io
import json
import random
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from environments.actions import create_task_set
from environments.graders import Submission
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec
from recipes.building.defaults import estimated_tokens
from recipes.definition import find_recipe, portable_recipes
from recipes.hub import ModelFacts
from runs.actions.storage import store_upload
from runs.models import Run, Worker
from tests.building.own import saved
from tests.plans.forms import fields_of
from tests.support.runs import QUICKSTART
from tests.training.tiny import tiny_tokenizer
from training.download import download_model

TEMPLATES = files("trl") / "chat_templates"
SEVEN_BILLION = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
PROBLEM = "A shop sells {} boxes of pencils on Monday and twice as many on Tuesday, at 4 dollars each. What is taken?"


def worked(number, steps):
    lines = "".join(
        f"On day {day} it sells {number} * 2 = <<{number}*2={number * 2}>> boxes.\n" for day in range(steps)
    )
    return {"question": PROBLEM.format(number), "answer": f"{lines}#### {number * 12}"}


def tasks_named(member, name, **splits):
    uploads = []
    for split, rows in splits.items():
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        uploads.append({"upload": str(store_upload(member, f"{split}.jsonl", io.BytesIO(content)).id)})
    return {"task_set": str(create_task_set(member, {"files": uploads, "name": name})[0].id)}


def problems(member, row=lambda number: {"question": PROBLEM.format(number), "answer": number * 12}):
    return tasks_named(member, "problems", train=map(row, range(100, 200)), test=map(row, range(200, 230)))


@pytest.fixture
def model_with(client, settings, tmp_path):
    def offer(template="llama3", context=32_768):
        configuration = SEVEN_BILLION | {"max_position_embeddings": context}
        (tmp_path / "config.json").write_text(json.dumps(configuration))
        (tmp_path / "chat_template.jinja").write_text((TEMPLATES / f"{template}.jinja").read_text())
        (tmp_path / "model.safetensors").write_text("weights")
        settings.INPUT_FOLDERS = {"large": str(tmp_path)}
        Worker.objects.update(folders=["large"])
        return {"folder": "large"}

    return offer


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(download_model(find_recipe(QUICKSTART).model))


@pytest.mark.parametrize("most_steps", [6, 60])
def test_worked_problems_get_to_reason_within_a_limit_that_fits_their_solutions(client, member, tokenizer, most_steps):
    rows = [worked(number, random.Random(number).randint(1, most_steps)) for number in range(100, 230)]
    prompt = saved(client, environment=tasks_named(member, "worked", train=rows[:100], test=rows[100:]))["prompt"]
    longest = max(len(tokenizer.encode(row["answer"])) for row in rows)
    assert longest < prompt["max_new_tokens"] <= max(4 * longest, 512)
    assert "step by step" in prompt["system"]
    assert "Answer:" in prompt["system"]


def test_held_out_solutions_do_not_move_the_limit(client, member):
    train, test = [worked(number, 2) for number in range(100, 200)], [worked(number, 300) for number in range(200, 230)]
    assert (
        saved(client, environment=tasks_named(member, "long", train=train, test=test))["prompt"]["max_new_tokens"]
        == 512
    )


@pytest.mark.parametrize(
    ("row", "asks"),
    [
        (lambda n: {"problem": PROBLEM.format(n), "answer": n}, "Answer:"),
        (lambda n: {"problem": PROBLEM.format(n), "answer": f"\\frac{{{n}}}{{7}}"}, "\\boxed{}"),
        (lambda n: {"question": PROBLEM.format(n), "choices": ["1", "2", "3", "4"], "answer": "ABCD"[n % 4]}, "letter"),
    ],
)
def test_problems_with_no_solutions_get_to_reason_too(client, member, row, asks):
    prompt = saved(client, environment=problems(member, row))["prompt"]
    assert (prompt["max_new_tokens"], prompt["brevity"]) == (1024, False)
    assert "step by step" in prompt["system"]
    assert asks in prompt["system"]


def test_a_few_labels_are_named_and_open_answers_are_not(client, member):
    tasks = problems(member, lambda n: {"question": f"Is {n} even?", "answer": n % 2 == 0})
    assert saved(client, environment=tasks)["prompt"]["system"].endswith("The final answer is one of: false, true.")
    tasks = problems(member, lambda n: {"question": f"Who has desk {n}?", "answer": f"Person {chr(n + 900)}"})
    assert "one of" not in saved(client, environment=tasks)["prompt"]["system"]


@pytest.mark.parametrize(("labels", "told"), [(("sad", "glad"), "one of: glad, sad."), ((0, 1), "1 is yes.")])
def test_a_set_that_is_only_evaluated_on_names_its_labels_too(client, member, labels, told):
    tasks = tasks_named(member, "moods", test=({"question": f"Day {n}?", "answer": labels[n % 2]} for n in range(30)))
    assert saved(client, environment=tasks)["prompt"]["system"].endswith(told)


def test_tasks_that_name_their_own_mark_are_not_asked_for_another(client, member):
    tasks = problems(member, lambda n: {"problem": f"{PROBLEM.format(n)} Use \\boxed{{}}.", "answer": n})
    assert saved(client, environment=tasks)["prompt"]["system"] == ""


@pytest.mark.parametrize(
    ("grader", "asks"),
    [
        ({"answer": {"place": "boxed"}}, "\\boxed{}"),
        ({"answer": {"place": "tag", "text": "result"}}, "between <result> and </result>"),
        ({"answer": {"place": "after", "text": "####"}}, '"####"'),
        ({"parts": [{"kind": "numeric"}, {"kind": "format", "tags": ["why", "sum"]}]}, "</why>\n<sum>"),
        ({"parts": [{"kind": "numeric"}, {"kind": "format", "max_characters": 9}]}, "only the final answer"),
        ({"example": "Total = {answer}"}, "Total = the final answer"),
    ],
)
def test_the_prompt_asks_for_what_the_grader_reads(client, grader, asks):
    assert asks in saved(client, grader={"parts": [{"kind": "numeric"}]} | grader)["prompt"]["system"]


def test_a_model_is_not_asked_to_reason_where_it_was_given_no_room(client):
    assert saved(client, prompt={"max_new_tokens": 12})["prompt"]["system"] == "Reply with only the final answer."


@pytest.mark.parametrize(
    ("template", "context", "chosen", "options", "limit"),
    [
        ("llama3", 32_768, {}, {}, 2048),
        ("qwen3", 32_768, {}, {"enable_thinking": False}, 2048),
        ("qwen3", 32_768, {"template_options": {"enable_thinking": True}}, {"enable_thinking": True}, 8192),
        ("deepseek_r1_distill", 32_768, {}, {}, 8192),
        ("gptoss", 32_768, {}, {}, 8192),
    ],
)
def test_a_thinking_model_has_it_turned_off_or_gets_room(
    client, member, model_with, template, context, chosen, options, limit
):
    recipe = saved(client, environment=problems(member), model=model_with(template, context), prompt=chosen)
    assert (recipe["prompt"]["template_options"], recipe["prompt"]["max_new_tokens"]) == (options, limit)
    assert recipe["trainer"]["learning_rate"] == 2e-5


def test_thinking_stays_on_for_a_grader_that_asks_for_thoughts(client, model_with):
    grader = {"parts": [{"kind": "numeric"}, {"kind": "format", "tags": ["think", "answer"]}]}
    prompt = saved(client, model=model_with("qwen3"), grader=grader)["prompt"]
    assert (prompt["template_options"], prompt["max_new_tokens"]) == ({}, 8192)


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        (lambda n: n, "Answer: 7"),
        (lambda n: "ABCD"[n % 4], "Answer: D"),
        (lambda n: f"shop {'abcd'[n % 4]}", "Answer: shop d"),
    ],
)
def test_the_default_grader_passes_a_reply_in_the_form_that_the_default_prompt_asks_for(client, member, answer, ending):
    recipe = saved(client, environment=problems(member, lambda n: {"question": PROBLEM.format(n), "answer": answer(n)}))
    assert '"Answer:"' in recipe["prompt"]["system"]
    reply = f"A shop sells 3 boxes, and then 4 more. That rules out B.\n{ending}"
    assert open_grader(GraderSpec(**recipe["grader"])).grade(Submission(reply, str(answer(7)))).outcome == "passed"


def test_the_limit_leaves_the_question_its_part_of_the_context(client, member, model_with):
    recipe = saved(client, environment=problems(member), model=model_with("deepseek_r1_distill", 4096))
    assert 3800 < recipe["prompt"]["max_new_tokens"] < 4096 - estimated_tokens(PROBLEM)


def test_no_template_that_opens_thoughts_is_left_without_room():
    renderer, opening = tiny_tokenizer(), 0
    for path in TEMPLATES.glob("*think*.jinja"), TEMPLATES.glob("[dgqn]*[0-9].jinja"):
        for each in path:
            facts = ModelFacts("model", template=each.read_text())
            renderer.chat_template, question = facts.template, [{"role": "user", "content": "?"}]
            text = renderer.apply_chat_template(
                question, tokenize=False, add_generation_prompt=True, **facts.thinking_off
            )
            if text.rstrip().endswith("<think>"):
                opening += 1
                assert facts.thinks(facts.thinking_off), each.name
    assert opening > 3


def test_a_model_that_cannot_be_read_from_here_gets_cautious_values(client):
    recipe = saved(client, model={"folder": "tiny"})
    assert (recipe["prompt"]["template_options"], recipe["trainer"]["learning_rate"]) == (
        {"enable_thinking": False},
        5e-5,
    )


def test_the_quickstarts_limit_is_only_for_its_own_tasks_and_model(client, model_with):
    sums = {"catalog": "reasoning-gym.chain_sum"}
    assert saved(client, environment=sums)["prompt"] == find_recipe(QUICKSTART).prompt.model_dump()
    for change in ({"model": model_with()}, {"environment": sums | {"settings": {"min_terms": 6}}}):
        prompt = saved(client, **{"environment": sums} | change)["prompt"]
        assert (prompt["max_new_tokens"] >= 1024, prompt["brevity"]) == (True, False)
    assert "<answer>" in saved(client, environment={"catalog": "reasoning-gym.leg_counting"})["prompt"]["system"]


def test_the_page_derives_for_the_model_and_the_grader_that_were_chosen_in_it(client, web, member, model_with):
    pages, url = web(member), f"/recipes/new/?task_set={problems(member)['task_set']}"
    model = model_with("qwen3")
    chosen = {"model_source": "folder", "model__folder": "large", "grader__answer__place": "boxed"}
    assert pages.post(url, fields_of(pages.get(url)) | chosen).status_code == 302
    grader = {"answer": {"place": "boxed"}, "parts": [{"kind": "numeric"}]}
    saved(client, 200, id="problems", environment={"task_set": "problems"}, model=model, grader=grader)


@pytest.mark.parametrize(
    ("environment", "limit"), [("problems", 2048), (QUICKSTART, 24), ("reasoning-gym.chain_sum", 2048)]
)
def test_an_evaluation_suits_its_base_model(client, member, model_with, environment, limit):
    problems(member)
    body = {"candidate": model_with("qwen3"), "base": {"folder": "large"}, "environment": environment}
    response = client.post("/api/v1/runs/", body | {"spending_limit": "1"})
    prompt = Run.objects.get(pk=response.json()["id"]).managed.job.recipe.prompt
    assert (prompt.max_new_tokens, prompt.template_options) == (limit, {"enable_thinking": False})


def test_recipes_from_before_brevity_was_a_field_keep_their_digests_and_their_files(client, member):
    assert not any("brevity" in recipe.model_dump()["prompt"] for recipe in portable_recipes() if not recipe.media)
    saved(client)
    row = member.team.recipes.get()
    row.definition["prompt"] = {"system": "Be brief.", "max_new_tokens": 64, "template_options": {}}
    row.save()
    exported = client.get("/api/v1/recipes/sums/export/?format=json").json()
    assert saved(client, 200, **exported)["prompt"] == row.definition["prompt"]


@pytest.mark.parametrize(
    ("entry", "shipped"), [("textarena.wordle", "2048-135m"), ("miniwob.enter-text", "click-button-135m")]
)
def test_a_recipe_does_not_start_from_another_games_words_and_limits(api, member, entry, shipped):
    client = api(member)
    assert client.post("/api/v1/recipes/", {"id": "mine", "environment": {"catalog": entry}}).status_code == 201
    mine, other = member.team.recipes.get().recipe, find_recipe(shipped)
    assert mine.prompt.system != other.prompt.system
    assert mine.prompt.max_new_tokens > other.prompt.max_new_tokens
    assert mine.prompt.max_turns is None
    assert mine.grader.description != other.grader.description
