"""From `heldout environments install` to a verified comparison, on a real console, as a member of a team."""

import json
import shutil

import pytest

from environments.packages.store import STORE_FOLDER
from tests.acceptance.frameworks import kit
from tests.acceptance.frameworks.own_runners import copy_from
from tests.acceptance.frameworks.test_verifiers import CLASSIC
from tests.support.browser import assert_accessible, screenshot
from tests.support.waiting import wait_until

PROJECT = """
from setuptools import setup
import os, urllib.request

def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True

assert fails(os.listdir, {data!r}) and fails(urllib.request.urlopen, {url!r}), "The build is not in a sandbox."
setup(
    name="echo", version="1", py_modules=["echo"], python_requires=">=3.12", install_requires=["pydantic<2"],
    entry_points={{"heldout.environments": ["echo = echo:Echo"]}},
)
"""
ECHO = """
import sys, pydantic
from environments.episodes import *

class Echo(Environment):
    def __init__(self, *_): pass
    @classmethod
    def survey(cls): return Survey(["versions"])
    def tasks(self, seed): return (Task(f"{n}: {sys.version[:4]}, {pydantic.VERSION[0]}", "") for n in range(9))
    def episode(self, task): return Once(task)

class Once(Episode):
    def __init__(self, task): self.task = task
    def start(self): return self.task.opening
"""
RECIPE = {
    "id": "tool-test",
    "environment": {"adapter": "verifiers", "name": "tool-test", "settings": {"pass_at": 1}},
    "prompt": {"max_new_tokens": 8, "brevity": True},
    "trainer": {"prompts_per_step": 1, "samples_per_prompt": 2},
    "qualification": {"tasks": 2, "steps": 1},
}


@pytest.fixture(scope="module")
def console(consoles):
    stack = consoles.make().start()
    stack.member = stack.add_user("ada")
    yield stack
    consoles.destroy(stack)


def install(console, *arguments):
    token = {"HELDOUT_URL": console.url, "HELDOUT_TOKEN": console.member.headers["Authorization"].split()[1]}
    words = ["environments", "install", *arguments, "--spending-limit", "5", "--json"]
    return console.heldout(*words, env=token, timeout=1200)


def installed(console, *arguments):
    done = install(console, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def opening(api, environment):
    play = api.post("plays/", json={"environment": environment}).json()
    wait_until(lambda: api.read(f"plays/{play['id']}/")["status"] != "working", 600)
    play = api.read(f"plays/{play['id']}/")
    assert play["status"] == "ready", play
    return play


def test_a_members_project_is_built_in_a_sandbox_with_the_python_and_libraries_that_it_needs(console, tmp_path):
    (project := tmp_path / "echo").mkdir()
    (project / "setup.py").write_text(PROJECT.format(data=str(console.folder / "postgres"), url=console.url))
    (project / "echo.py").write_text(ECHO)
    package = installed(console, project)
    assert (package["name"], package["python"], package["environments"]) == ("echo", "3.12", {"echo": ["versions"]})

    # As on a worker that has never seen it.
    [built] = console.folder.glob(f"caches/*/{STORE_FOLDER}/{package['sha256']}")
    shutil.rmtree(built)
    assert opening(console.member, "echo.versions")["messages"][0]["content"].endswith("3.12, 1")

    (tmp_path / "echo.tar").write_bytes(console.member.get(f"packages/{package['id']}/file/").content)
    assert console.heldout("environments", "remove", "echo").returncode == 0
    assert "echo" not in console.heldout("environments", "list").stdout
    assert installed(console, tmp_path / "echo.tar")["sha256"] == package["sha256"]


def test_an_install_that_fails_says_why(console):
    for arguments, cause in ((["six==0.0.0.1"], "six==0.0.0.1"), (["six"], "--with")):
        done = install(console, *arguments)
        assert done.returncode and cause in done.stderr, done.stdout + done.stderr


def test_a_published_package_trains_to_a_verified_comparison(console, browse_stack, tmp_path):
    copy_from(kit.checkout("verifiers"), CLASSIC, "environments/tool_test", tmp_path)
    package, api = installed(console, tmp_path / "tool_test"), console.member
    # It asks for any verifiers from 0.1.9, and the newest cannot run it.
    assert package["distributions"]["verifiers"] < "0.4" and package["environments"] == {"verifiers": ["tool-test"]}
    assert api.read("environments/verifiers/")["status"] == "runnable"
    assert len(opening(api, "verifiers.tool-test")["tools"]) == 4
    pages = {"list": "/packages/", "new": "/packages/new/", "one": f"/packages/{package['id']}/"}
    for name, path in pages.items():
        assert_accessible(page := browse_stack(console, path))
        screenshot(page, f"packages-{name}")

    saved = api.post("recipes/", json=RECIPE)
    assert saved.status_code == 201, saved.text
    run = api.post("recipes/tool-test/qualify/", json={"spending_limit": "5"}).json()
    comparison, run = api.comparison(run, 1800), api.run(run)
    print("\n", api.read("recipes/tool-test/")["unavailable_reason"], saved.json()["prompt"])
    assert (run["status"], comparison["trust"]) == ("succeeded", "verified"), api.log(run)[-3000:]
    assert all(phase["attempts"] and not phase["errors"] for phase in run["phases"].values())
