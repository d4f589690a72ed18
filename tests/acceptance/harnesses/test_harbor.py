"""The whole of Harbor, under a Python of its own, reads our task folders and writes the job that we import."""

import os
import subprocess
import sys

from environments.harbor.suite.__main__ import write_task
from environments.harbor.suite.generator import FAMILIES, generate
from scripts.install_harbor import REQUIREMENT
from scripts.install_harnesses import FOLDER
from tests.evidence.builders import zipped
from tests.harbor.builders import trial, write

SCRIPT = """
from pathlib import Path
from harbor.models.task.task import Task
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.result import TrialResult

for folder in Path("tasks").iterdir():
    assert Task(folder).instruction
for path in sorted(Path("job").glob("*/result.json")):
    result = TrialResult.model_validate_json(path.read_text())
    path.write_text(result.model_dump_json(indent=4))
    path.with_name("config.json").write_text(result.config.model_dump_json(indent=4))
    print(result.reward_valid)
"""


def test_harbor_reads_the_suite_and_agrees_on_which_rewards_count(api, member, tmp_path):
    for family in FAMILIES:
        write_task(generate(family, "0-0"), tmp_path / "tasks" / family)
    write(tmp_path, trial("a", 1) | trial("b", 0, "AgentTimeoutError") | trial("c", 0, "ApiError") | trial("d", None))
    conda = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [*conda, "--root-prefix", FOLDER / "downloads", "--prefix", tmp_path / "python", "python=3.12"], check=True
    )
    command = [
        sys.executable,
        "-m",
        "uv",
        "--system-certs",
        "run",
        "--no-project",
        "--isolated",
        "--no-python-downloads",
    ]
    command += ["--python", tmp_path / "python/bin/python", "--with", REQUIREMENT, "python", "-c", SCRIPT]
    environment = os.environ | {"HARBOR_TELEMETRY": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in (tmp_path / "job").rglob("*.json")}
    run = api(member).post("/api/v1/harbor/jobs/", zipped(files), content_type="application/zip").json()
    rows = api(member).get(f"/api/v1/runs/{run['id']}/attempts/").json()["results"]
    assert [row["outcome"] for row in rows] == ["passed", "failed", "error", "error"]
    assert done.stdout.split() == [str(row["outcome"] != "error") for row in rows]
