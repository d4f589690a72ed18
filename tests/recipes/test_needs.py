import grimp
import pytest

from environments.graders.spec import GraderSpec
from recipes.definition import TaskSource, find_recipe
from recipes.queries.availability import availability_of
from recipes.runtime import JOB_SOURCES, ROOT, TRAINING_LABEL, worker_labels
from tests.support.adapters import install_adapter
from tests.support.runs import QUICKSTART, make_worker


def source(adapter, name="any"):
    return {"environment": TaskSource(adapter=adapter, name=name, label=name)}


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (source("textarena"), "Install the `textarena` extra"),
        (source("theirs"), "has the adapter theirs"),
        (source("reasoning_gym", "countdown"), "Install bubblewrap"),
        ({"grader": GraderSpec(kind="composed", parts=[{"kind": "math"}])}, "Install bubblewrap"),
    ],
)
def test_a_recipe_goes_only_to_workers_that_have_its_adapter_and_a_sandbox(change, reason, tmp_path, monkeypatch):
    recipe = find_recipe(QUICKSTART).model_copy(update=change)
    make_worker()
    assert reason in availability_of(recipe).reason
    before = worker_labels()
    install_adapter(tmp_path, monkeypatch, "theirs", "")
    equipped = make_worker(labels=worker_labels())
    assert availability_of(recipe).workers == (equipped,)
    assert equipped.labels[TRAINING_LABEL] != before[TRAINING_LABEL]


def test_the_runtimes_digest_covers_the_modules_that_a_job_imports():
    files = {pattern: list(ROOT.glob(pattern)) for pattern in JOB_SOURCES}
    assert all(files.values())
    paths = (path.relative_to(ROOT).with_suffix("") for found in files.values() for path in found)
    covered = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    graph = grimp.build_graph("training", "recipes", "environments", "runs", cache_dir=None)
    # A job loads these by name, or starts them as processes.
    roots = {"training", "environments.adapters", "environments.host"}
    imported = {module for root in roots for module in graph.find_upstream_modules(root, as_package=True)}
    only_for_messages = {"runs.evidence.wording", *graph.find_upstream_modules("runs.evidence.wording")}
    assert imported - covered - only_for_messages == set()
