"""What the tests of Harbor's sandboxes share."""

import pytest

from environments.harbor.trials import open_trials
from environments.harnesses.check import DONE, scripted_answer
from environments.harnesses.install import install_harbor
from environments.harnesses.sandbox import SandboxSpec
from recipes.compile import JobRequest, Settings
from recipes.definition import Recipe, find_recipe
from scripts.install_harnesses import FOLDER
from tests.acceptance.frameworks.containers import BASE, closed_engine
from tests.support.harnesses import harness_folder_with

HARNESS, DOCKERFILE, TEST, SOLUTION = "pi-minimal", "environment/Dockerfile", "tests/test.sh", "solution/solve.sh"
DOCKER = SandboxSpec("docker", image=BASE)


@pytest.fixture(scope="module")
def harnesses(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HELDOUT_HARNESSES", str(FOLDER))
        install_harbor()
        folder = harness_folder_with(tmp_path_factory.mktemp("harnesses"), "pi", "claude-code")
        patch.setenv("HELDOUT_HARNESSES", str(folder))
        yield folder


@pytest.fixture(scope="module")
def engine(harnesses):
    with closed_engine() as engine, pytest.MonkeyPatch.context() as patch:
        for name, value in (engine.variables | {"HF_HUB_OFFLINE": "1", "HELDOUT_THREADS": "1"}).items():
            patch.setenv(name, value)
        yield engine
        assert not leftovers(engine)


@pytest.fixture(scope="module")
def trials(engine):
    with open_trials("docker") as trials:
        yield trials


def leftovers(engine):
    networks = [each["Name"] for each in engine.api.networks() if each["Name"].startswith("heldout")]
    # The engine's old builder leaves a stopped container where a build fails.
    ours = engine.api.containers(all=True, filters={"label": "heldout.run"})
    return [*engine.api.containers(), *ours, *networks, *(engine.api.volumes()["Volumes"] or ())]


def judged(trials, task, command, spec=DOCKER):
    seen = []

    def work(sandbox, turn):
        seen.append(sandbox.run(command, spec.limits.seconds))

    return trials.play(task, spec, work).judgement, seen[0]


async def silent(call):
    return scripted_answer(call, {"role": "assistant", "content": DONE})


def assert_three_phases(inputs, folder):
    """The real 135M model, in a real harness: one task on each side, and one step of two attempts."""
    from tests.training.jobs import run

    recipe = find_recipe("harnesses-135m").model_dump() | {"warm_start": None}
    recipe["environment"] = {"adapter": "harbor", "name": "own", "label": "Own", "settings": {"sha256": "0" * 64}}
    recipe["harnesses"] = {"training": [HARNESS], "evaluation": [HARNESS], "sandbox": "docker", "limits": {"turns": 3}}
    recipe["prompt"]["max_new_tokens"] = 8
    recipe["trainer"] |= {"prompts_per_step": 1, "samples_per_prompt": 2, "skip_steps_without_contrast": False}
    request = JobRequest(recipe=Recipe(**recipe), mode="train_and_compare", settings=Settings(tasks=1, steps=1))
    job = run(folder, request, inputs=inputs)
    assert job.status == 0, (folder / "failure").read_text()
    job.assert_manifest_matches_events()
    outcomes = [[each.outcome for each in job.attempts(phase)] for phase in ("baseline", "training", "evaluation")]
    assert outcomes == [["failed"], ["failed"] * 2, ["failed"]]
    assert job.manifest.provenance["sandbox"]["harbor"] == "0.25.0"
