"""The other kinds of job in two CPU processes. Each starts a follower, which takes too long for the usual tests."""

import pytest

from recipes.compile import JobRequest
from recipes.definition import Model
from scripts.install_vllm_cpu import PYTHON
from tests.acceptance.training.test_vllm import RECIPE, ROUNDING, gaps_of
from tests.harnesses.conftest import harnesses, installed_folder, own_definition, own_harness  # noqa: F401
from tests.harnesses.test_job import REWRITES, recipe_in, uploaded_set
from tests.results.test_candidate import trained
from tests.training.conftest import empty_hub, guessing, one_thread, tiny_hub  # noqa: F401
from tests.training.guessing import guessing_recipe
from tests.training.jobs import request_for, run
from tests.training.tiny import tiny_recipe
from training.ranks.leader import Ranks

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def shared(recipe, gpus=2):
    return recipe.model_copy(update={"runtime": recipe.runtime.model_copy(update={"gpus": gpus})})


def succeeded(done):
    assert done.status == 0, (done.folder / "failure").read_text()
    done.assert_manifest_matches_events()
    return done


def replies(done, phase):
    return [(event.task_id, event.output) for event in done.attempts(phase)]


@pytest.mark.usefixtures("tiny_hub", "guessing")
def test_three_processes_share_the_turns_of_episodes(tmp_path):
    done = succeeded(run(tmp_path / "run", request_for(shared(guessing_recipe(capacity=5), 3), steps=2)))
    assert max(event.usage.turns for event in done.attempts("training")) == 3
    assert len(gaps_of(done)) == 2 and max(gaps_of(done)) < 1e-4


@pytest.mark.usefixtures("tiny_hub")
def test_harnesses_after_a_warm_start(own_harness, tmp_path):  # noqa: F811
    name, inputs = own_harness(REWRITES), tmp_path / "inputs"
    recipe = shared(recipe_in([name], [name], environment=uploaded_set(inputs)))
    done = succeeded(run(tmp_path / "run", request_for(recipe, tasks=1, steps=1), inputs=inputs))
    assert [stage.kind for stage in done.manifest.stages] == ["supervised", "grpo"]
    [step] = done.events("metric", "training")
    assert step.values["logprob_gap"] < 1e-4 < step.values["grad_norm"]


@pytest.mark.usefixtures("tiny_hub")
def test_a_candidate_gives_the_replies_that_it_gives_in_one_process(tmp_path):
    trained("dora", tmp_path / "inputs/candidate")

    def scored(gpus):
        request = request_for(shared(tiny_recipe(), gpus), mode="evaluate", tasks=8)
        request = JobRequest(**dict(request) | {"candidate": Model(id="ours", folder="ours")})
        done = succeeded(run(tmp_path / str(gpus), request, inputs=tmp_path / "inputs"))
        return replies(done, "baseline"), replies(done, "evaluation")

    before, after = scored(2)
    assert (before, after) == scored(1)
    assert before[4:] != after[4:]


@pytest.mark.usefixtures("tiny_hub")
def test_an_error_in_a_follower_is_the_runs_reason(tmp_path, monkeypatch):
    ask = Ranks._ask

    def with_a_token_that_the_model_lacks(self, own, method, *arguments):
        if method == "sample":
            arguments = ([[], [[10**6]]], *arguments[1:])
        return ask(self, own, method, *arguments)

    monkeypatch.setattr(Ranks, "_ask", with_a_token_that_the_model_lacks)
    done = run(tmp_path / "run", request_for(shared(tiny_recipe())))
    assert done.status == 1
    assert (done.folder / "failure").read_text().startswith("Process 2 of 2 failed. IndexError: index out of range")


def test_each_process_samples_with_a_vllm_of_its_own(tmp_path, monkeypatch):
    assert PYTHON.exists(), "`make acceptance` installs vLLM."
    monkeypatch.setenv("HELDOUT_SAMPLER", "vllm")
    monkeypatch.setenv("HELDOUT_VLLM_PYTHON", str(PYTHON))
    done = succeeded(run(tmp_path / "run", request_for(shared(RECIPE), tasks=2, steps=3)))
    print(f"\nlogprob_gap by step: {gaps_of(done)}")
    assert done.manifest.provenance["sampler"] == "vllm"
    assert len(gaps_of(done)) > 1 and max(gaps_of(done)) < ROUNDING
