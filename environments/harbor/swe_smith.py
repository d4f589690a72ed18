"""SWE-smith's instances as Harbor tasks.

An instance's image has the repository without its bug. So the bug is put in as the sandbox starts, and the agent's
changes are judged as SWE-smith judges a patch: in a new container, with the tests as they were.
"""

import hashlib
import json
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from environments.harbor.folders import task_from
from environments.harbor.task import File, HarborTask, Unsupported

TEST_SECONDS = 1800
_BUG = ".heldout-bug.patch"
_INSTRUCTION = "The repository in /testbed has the issue below. Fix it. Changes to its tests do not count.\n\n{}\n"
_CONFIGURATION = f"""schema_version = "1.4"

[environment]
docker_image = {{image}}
workdir = "/testbed"
network_mode = "no-network"
build_timeout_sec = 1800

[verifier]
timeout_sec = {TEST_SECONDS}
environment_mode = "separate"

[[verifier.collect]]
command = "cd /testbed && git add --all && git diff --cached --binary heldout-start > /logs/artifacts/agent.patch"

[[steps]]
name = "fix"
"""
# As on the instance's own branch, the failing tests are gone. So is all that still holds the code without its bug.
_SETUP = """#!/bin/bash
set -e
git apply .heldout-bug.patch
rm -f .heldout-bug.patch setup.sh {failing}
if git cat-file -e HEAD:setup.sh 2>/dev/null; then git checkout -- setup.sh; fi
find . -name __pycache__ -prune -exec rm -rf {{}} +
git ls-files -z | while IFS= read -r -d '' path; do [ ! -e "$path" ] || printf '%s\\0' "$path"; done > /tmp/tracked
rm -rf .git
git init --quiet
xargs -0 git add --force -- < /tmp/tracked
git add --all
git -c user.name=heldout -c user.email=heldout@localhost commit --quiet --message Start
git tag heldout-start
"""
_SOLUTION = "#!/bin/bash\ngit apply --reverse <<'END_OF_THE_PATCH'\n{}END_OF_THE_PATCH\n"
_TEST = """#!/bin/bash
cd /testbed && git apply /tests/bug.patch || exit
patch=/logs/artifacts/agent.patch
if [ ! -f $patch ] || {{ [ -s $patch ] && ! git apply {excluded} $patch; }}; then
  echo "The agent's changes could not be applied."; echo 0 > /logs/verifier/reward.txt; exit
fi
source /opt/miniconda3/bin/activate && conda activate testbed && command -v pytest >/dev/null || exit
pytest --disable-warnings --color=no --tb=no --verbose {files} 2>&1 | tee /logs/verifier/pytest.log
awk -f /tests/grade.awk /tests/wanted.txt /logs/verifier/pytest.log
"""
# A test's last result counts, and one that has none has failed. Under xdist the result comes before the name.
_GRADE = """
NR == FNR { wanted[$0]; next }
$2 ~ /^(PASSED|FAILED|SKIPPED|ERROR|XFAIL)/ { result[$1] = $2 }
$1 ~ /^\\[gw[0-9]+\\]$/ { result[$NF] = $(NF - 1) }
END {
  for (test in wanted) if (result[test] !~ /^(PASSED|XFAIL)/ && failed++ < 10) print "Did not pass: " test
  print (failed ? 0 : 1) > "/logs/verifier/reward.txt"
}
"""

# SWE-bench's files, and some copies of these, hold each list as JSON text.
_Tests = Annotated[list[str], BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)]


class Instance(BaseModel):
    instance_id: str
    image_name: Annotated[str, Field(min_length=1)]
    # It makes the bug.
    patch: Annotated[str, Field(min_length=1)]
    problem_statement: str | None = None
    FAIL_TO_PASS: Annotated[_Tests, Field(min_length=1)]
    PASS_TO_PASS: _Tests


def instances_in(start: Path, root: Path) -> Iterator[tuple[str, Callable[[], HarborTask]]]:
    """Each one's name and reader, from the JSON, JSON Lines and Parquet files in or at `start`."""
    for path in [start] if start.is_file() else sorted(start.rglob("*")):
        is_inside = path.is_file() and path.resolve().is_relative_to(root.resolve())
        if is_inside and path.suffix in (".json", ".jsonl", ".parquet") and not path.name.startswith("._"):
            yield from ((str(row["instance_id"]), partial(task_of, row)) for row in _rows(path) if _is_instance(row))


def _is_instance(row: object) -> bool:
    return isinstance(row, dict) and row.keys() >= {"instance_id", "FAIL_TO_PASS"}


def _rows(path: Path) -> Iterator[Any]:
    try:
        if path.suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            yield from (row for batch in ParquetFile(path).iter_batches(64) for row in batch.to_pylist())
        elif path.suffix == ".jsonl":
            with path.open(encoding="utf-8-sig") as lines:
                yield from (json.loads(line) for line in lines if line.strip())
        else:
            yield from found if isinstance(found := json.loads(path.read_bytes()), list) else [found]
    except (ValueError, RecursionError) as error:
        raise Unsupported(f"{path.name} cannot be read: {error}.") from None


def task_of(row: dict[str, Any]) -> HarborTask:
    try:
        instance = Instance.model_validate(row)
    except ValidationError as error:
        first = error.errors()[0]
        raise Unsupported(f"Its {first['loc'][0]} is wrong: {first['msg']}.") from None
    if not (instance.problem_statement or "").strip():
        raise Unsupported("It has no problem_statement, so the agent would not know what to fix.")
    wanted, patch = [*instance.FAIL_TO_PASS, *instance.PASS_TO_PASS], instance.patch.removesuffix("\n") + "\n"
    files = _files_of(wanted)
    # A conftest.py, or a setting of pytest's, could pass every test.
    kept = [*files, "*conftest.py", "*pytest.ini", "*sitecustomize.py", "pytest.py"]
    texts = {
        "task.toml": _CONFIGURATION.format(image=json.dumps(instance.image_name)),
        "steps/fix/instruction.md": _INSTRUCTION.format(instance.problem_statement),
        "steps/fix/workdir/setup.sh": _SETUP.format(failing=shlex.join(_files_of(instance.FAIL_TO_PASS))),
        f"steps/fix/workdir/{_BUG}": patch,
        "tests/test.sh": _TEST.format(
            excluded=shlex.join(f"--exclude={path}" for path in kept), files=shlex.join(files)
        ),
        "tests/bug.patch": patch,
        "tests/wanted.txt": "".join(f"{test}\n" for test in wanted),
        "tests/grade.awk": _GRADE,
        "solution/solve.sh": _SOLUTION.format(patch),
    }
    if "\r" in patch:
        # The line ends of a script are tidied, and these belong to the code.
        texts |= {"solution/solve.sh": "git apply --reverse /solution/bug.patch\n", "solution/bug.patch": patch}
    return task_from({path: File(content=text.encode()) for path, text in texts.items()}, instance.instance_id)


def bug_of(task: HarborTask) -> str | None:
    """A hash of an instance's patch, which several descriptions may share. None for any other task."""
    patch = task.all_steps[0].files.get(_BUG)
    return hashlib.sha256(patch.content).hexdigest() if patch else None


def _files_of(tests: list[str]) -> list[str]:
    return sorted({test.partition("::")[0] for test in tests})
