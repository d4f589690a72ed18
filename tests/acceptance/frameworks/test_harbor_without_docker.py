"""Harbor's cookbook in bubblewrap. Its tasks declare every public host, and are given the package index alone."""

import pytest

from environments.harbor.folders import read_task
from environments.harbor.trials import Trials, proven
from environments.harnesses.sandbox import SandboxSpec
from runs.runtimes.egress import OPEN_VARIABLE
from tests.acceptance.frameworks import kit
from tests.harbor.builders import REWARD, read

INDEX = [place for place in kit.MIRRORS if "huggingface" not in place]
HOSTS = [place.partition(":")[0] for place in INDEX]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    monkeypatch.setenv("HELDOUT_TASK_NETWORK", "true")
    monkeypatch.setenv(OPEN_VARIABLE, ",".join(INDEX))


@pytest.mark.parametrize("name", ["simple-task", "multi-reward", "multi-step", "skills"])
def test_a_task_with_no_service_passes_its_check(name):
    folder = kit.checkout("harbor_cookbook") / "harbor_cookbook/recipes" / name
    task = read_task(folder, folder, name)
    narrowed = {part: getattr(task, part).model_copy(update={"hosts": HOSTS}) for part in ("tests", "solution")}
    proven(task.model_copy(update=narrowed), SandboxSpec(), Trials())


def test_pip_installs_into_the_sandbox(tmp_path):
    changes = {
        "environment/Dockerfile": "FROM python:3.12-slim\nWORKDIR /app\nRUN pip install --no-cache-dir cowsay==6.1",
        "solution/solve.sh": "cowsay -t hello > said",
        "tests/test.sh": f"python -c 'import cowsay' || exit; cat said | grep -c hello > {REWARD}",
    }
    proven(read(tmp_path, changes, networked=True), SandboxSpec(), Trials())
