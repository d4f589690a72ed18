"""SWE-smith's data and images are out of reach, so these instances are made here, in its format."""

import json

import pytest

from environments.harbor.check import check_folders
from environments.harbor.swe_smith import task_of
from environments.harbor.task import TASKS_PATH, CheckJob, read_entries, read_stored_task
from environments.harnesses.check import scripted_policy
from tests.acceptance.frameworks import harbor_kit, kit
from tests.acceptance.frameworks.containers import BASE, build
from tests.acceptance.frameworks.harbor_kit import (
    HARNESS,
    assert_three_phases,
    judged,
    silent,
)
from tests.harbor.builders import write
from tests.support.harnesses import play

pytestmark = pytest.mark.usefixtures("engine")
harnesses, engine, trials = harbor_kit.harnesses, harbor_kit.engine, harbor_kit.trials
CLEAN = "".join(
    f"def {name}(a, b):\n    return a {sign} b\n\n\n"
    for name, sign in {"add": "+", "sub": "-", "mul": "*", "mod": "%"}.items()
)
RESULTS = {"add": 7, "sub": 3, "mul": 10, "mod": 1}
SWE_IMAGE = f"""FROM {BASE}
RUN pip install pytest && mkdir -p /opt/miniconda3/bin && echo 'conda() {{ :; }}' > /opt/miniconda3/bin/activate
WORKDIR /testbed
COPY repository .
RUN git init -q && git add . && git -c user.name=Tests -c user.email=tests@example.com commit -qm Start
"""


@pytest.fixture(scope="module")
def instances(engine):
    """Four bugs in one small repository, as rows of SWE-smith's data set."""
    files = {
        f"test_{name}.py": f"import sums\n\ndef test_it():\n    assert sums.{name}(5, 2) == {value}\n"
        for name, value in RESULTS.items()
    }
    build(
        engine,
        "swesmith-sums",
        SWE_IMAGE,
        {f"repository/{path}": text for path, text in (files | {"sums.py": CLEAN}).items()},
    )
    rows, lines = [], CLEAN.splitlines()
    for number, name in enumerate(RESULTS):
        at = 4 * number
        hunk = f"@@ -{at + 1},3 +{at + 1},3 @@\n {lines[at]}\n-{lines[at + 1]}\n+    return a\n \n"
        row = {"instance_id": f"tests__sums.0123abcd.func_basic__{name}", "repo": "swesmith/tests__sums.0123abcd"}
        row |= {"image_name": "swesmith-sums", "problem_statement": f"sums.{name} ignores its second argument."}
        row |= {"patch": f"diff --git a/sums.py b/sums.py\n--- a/sums.py\n+++ b/sums.py\n{hunk}"}
        others = [f"test_{other}.py::test_it" for other in RESULTS if other != name]
        rows.append(row | {"FAIL_TO_PASS": [f"test_{name}.py::test_it"], "PASS_TO_PASS": others})
    return rows


SWE_SMITHS_OWN = """
import json, sys
from swebench.harness.grading import get_resolution_status
from swesmith.harness.grading import get_eval_tests_report
from swesmith.profiles.python import Addict75284f95

row, logs = json.load(sys.stdin)
reports = [get_eval_tests_report(Addict75284f95().log_parser(log), row) for log in logs]
print(json.dumps([int(get_resolution_status(report) == "RESOLVED_FULL") for report in reports]))
"""


@pytest.fixture(scope="session", autouse=True)
def swe_smith():
    """Before the network is closed."""
    package = kit.install("swesmith[validate]==0.0.9", "swebench<5")
    return package.installed and package


def test_a_swe_smith_instance_hides_its_fix_and_gets_swe_smiths_own_grades(instances, trials, swe_smith):
    instance = task_of(instances[0])
    fix = "sed -i '2s/$/ + b/' sums.py"
    cheat = "echo 'import sums; sums.add = lambda a, b: a + b' > conftest.py; echo 'def test_it(): pass' > test_add.py"
    agents = [f"ls; git log --oneline --all | wc -l; grep -rc 'a + b' .; {fix}", cheat, f"{fix}; sed -i s/%/+/ sums.py"]
    judgements, seen = zip(*(judged(trials, instance, agent) for agent in agents), strict=True)
    listed = seen[0].output.splitlines()
    assert listed[:5] == ["sums.py", "test_mod.py", "test_mul.py", "test_sub.py", "1"]
    assert all(line.endswith(":0") for line in listed[5:])
    theirs = kit.run_in(swe_smith, SWE_SMITHS_OWN, [instances[0], [each.reason for each in judgements]])
    assert [each.reward for each in judgements] == theirs == [1, 0, 0]
    played = [play(HARNESS, policy, [instance], sandbox="docker")[0] for policy in (scripted_policy, silent)]
    assert [each.judgement.outcome for each in played] == ["passed", "failed"]


def test_swe_smith_instances_are_imported_by_any_team_and_the_real_model_trains_on_them(instances, tmp_path):
    rows = [*instances, instances[0] | {"instance_id": "unworded", "problem_statement": ""}]
    write(tmp_path / "source", {"train.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    (stored := tmp_path / "inputs/tasks").mkdir(parents=True)
    report = check_folders(tmp_path / "source", CheckJob(sandbox="docker"), stored, threads=2)
    assert [each.name for each in report.left_out] == ["unworded"], report
    assert read_stored_task(stored / TASKS_PATH, read_entries(stored / TASKS_PATH)[0].digest).command
    assert_three_phases(stored.parent, tmp_path / "run")
