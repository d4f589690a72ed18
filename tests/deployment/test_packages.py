"""The wheels, and a console installed from one with no extras. tests/journeys has the git URL and `train`."""

import ast
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.commands import ROOT, run_command
from tests.support.installations import PINNED, Installation, build_wheel, output_of, visit_pages
from tests.support.jobs import event_line
from tests.support.runs import QUICKSTART

PACKAGES = ("console", "workers", "training", "recipes", "environments", "runs", "teams")
# Outside training, the only code that may import what the plain install lacks.
NEED_AN_EXTRA = {
    "environments/adapters/appworld/world.py": {"appworld"},
    "environments/adapters/browsergym/adapter.py": {"browsergym", "gymnasium"},
    "environments/adapters/formulas/adapter.py": {"matplotlib"},
    "environments/adapters/gem/adapter.py": {"gem"},
    "environments/adapters/inspect/evaluation.py": {"inspect_ai"},
    "environments/adapters/inspect/tasks.py": {"inspect_ai"},
    "environments/adapters/miniwob/browser.py": {"playwright"},
    "environments/adapters/nemo_gym/servers.py": {"aiohttp", "nemo_gym", "omegaconf"},
    "environments/adapters/reasoning_gym/examples.py": {"reasoning_gym"},
    "environments/adapters/skyrl_gym/adapter.py": {"datasets", "omegaconf", "skyrl_gym"},
    "environments/adapters/textarena/adapter.py": {"textarena"},
    "environments/adapters/verifiers/classic.py": {"verifiers"},
    "environments/adapters/verifiers/scripts.py": {"verifiers"},
    "environments/adapters/verifiers/taskset.py": {"verifiers"},
    "environments/eval_logs/inspect_ai.py": {"compression"},
    "environments/graders/programs/equivalence.py": {"math_verify", "sympy"},
    "environments/harbor/host/agent.py": {"harbor"},
    "environments/harbor/host/cloud.py": {"harbor"},
    "environments/harbor/host/docker.py": {"harbor"},
    "environments/harbor/host/trial.py": {"harbor"},
    "environments/harnesses/proxy.py": {"uvicorn"},
    "heldout/trl.py": {"transformers"},
    "recipes/tokenizing.py": {"tokenizers"},
    "runs/runtimes/cloud.py": {"daytona", "e2b", "modal"},
    "runs/runtimes/clusters/kubernetes.py": {"kubernetes"},
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("plain")).with_libraries().add(*PINNED, wheel)


@pytest.fixture(scope="module")
def installed(plain, consoles):
    stack = plain.take_over(consoles.make(fresh=True))
    yield stack.start()
    consoles.destroy(stack)


def sources(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in files if not path.name.startswith(".")}


def libraries_of(source):
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


def test_the_wheel_holds_every_file_of_the_product_and_no_other(wheel):
    places = {name: name for name in PACKAGES} | {"client/heldout": "heldout", "templates": "console/templates"}
    expected = {Path(inside, file) for folder, inside in places.items() for file in sources(ROOT / folder)}
    with zipfile.ZipFile(wheel) as archive:
        assert {Path(name) for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_plain_install_has_every_library_but_those_of_the_extras(wheel, plain):
    assert not plain.packages() & {"torch", "transformers", "trl", "peft", "reasoning-gym", "pytest"}
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if name.endswith(".py") and not name.startswith("training/")]
        # Also what a function imports only when it is called.
        imported = {name: libraries_of(archive.read(name)) for name in files}
    probe = "import sys, importlib.util as u; print(*(name for name in sys.argv[1:] if not u.find_spec(name)))"
    absent = set(output_of(plain.python, "-I", "-c", probe, *set().union(*imported.values())).split())
    assert {name: used & absent for name, used in imported.items() if used & absent} == NEED_AN_EXTRA


def test_the_installed_console_runs_a_job_and_serves_its_pages(installed, tmp_path):
    events = [event_line("a"), event_line("a").replace("baseline", "evaluation")]
    program = "import heldout, sys; print(*sys.argv[1:], sep='\\n')"
    run = installed.api.launch(command=["{python}", "-c", program, *events], runtime="bubblewrap")
    assert installed.api.comparison(run)["pairs"] == 1
    served = visit_pages(
        installed.sign_in_link, f"/runs/{run['id']}/", f"/runs/{run['id']}/comparison/", "/recipes/", "/tasks/"
    )
    assert {"/catalog/", "/workers/", f"/recipes/{QUICKSTART}/", f"/runs/{run['id']}/report/"} <= served
    assert {"css", "js", "svg"} <= {path.rpartition(".")[2] for path in served}
    (tmp_path / "bundle.zip").write_bytes(installed.api.get(f"runs/{run['id']}/evidence/").content)
    verified = installed.heldout("verify", tmp_path / "bundle.zip")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert "Traceback" not in installed.logs()


def test_a_missing_extra_is_named(installed):
    assert "`train` extra" in installed.api.read(f"recipes/{QUICKSTART}/")["unavailable_reason"]
    for adapter, name, extra in (("reasoning_gym", "chain_sum", "train"), ("textarena", "2048", "textarena")):
        checked = installed.heldout("environments", "check", adapter, name, cwd=installed.folder.parent)
        assert (checked.returncode, f"`{extra}`" in checked.stderr) == (2, True), checked.stderr


def test_the_client_installs_alone_and_drives_a_console(installed, tmp_path):
    client = Installation(tmp_path / "client").add("--no-index", build_wheel(ROOT / "client", tmp_path / "wheel"))
    assert client.packages() == {"heldout-client"}
    run = installed.api.launch(external=True, name="from afar")
    shown = run_command(client.heldout, "show", run["id"], env=installed.env, cwd=tmp_path)
    assert "from afar" in shown.stdout, shown.stderr
