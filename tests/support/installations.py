"""Heldout as users install it: in an environment of its own, outside the checkout."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urljoin

import requests

from tests.support.commands import ROOT, run_command
from tests.support.libraries import link_declared_libraries
from tests.support.stack import sign_in

PINNED = ("--constraint", ROOT / "constraints.txt")


def output_of(*command, cwd=ROOT):
    done = run_command(*command, env=os.environ, cwd=cwd, timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*args):
    return output_of(sys.executable, "-m", "uv", "--system-certs", *args)


def build_wheel(project, folder):
    uv("build", "--wheel", "--out-dir", folder, project)
    [wheel] = folder.glob("*.whl")
    return wheel


def copy_checkout(folder):
    """The files as they are now, committed or not, without those that git would ignore. It needs no .git."""
    output_of("git", "init", "--quiet", folder)
    listed = ("ls-files", "-z", "--others", "--exclude-standard")
    for name in output_of("git", "--git-dir", folder / ".git", "--work-tree", ROOT, *listed).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def git_url(folder):
    """Of a new repository, whose one commit is the checkout as it is now."""
    git = ("git", "-C", copy_checkout(folder), "-c", "user.name=tests", "-c", "user.email=tests@example.com")
    output_of(*git, "add", "--all")
    output_of(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=The checkout")
    return f"git+{folder.as_uri()}"


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.python, self.heldout = folder / "bin/python", folder / "bin/heldout"
        uv("venv", "--no-project", "--python", sys.executable, folder)

    def add(self, *requirements):
        uv("pip", "install", "--python", self.python, *requirements)
        return self

    def with_libraries(self, *extras):
        """Links the libraries that Heldout declares, so that installing it finds them there and compiled."""
        link_declared_libraries(self.folder, extras)
        return self

    def packages(self):
        return {row["name"] for row in json.loads(uv("pip", "list", "--python", self.python, "--format=json"))}

    def take_over(self, stack):
        """The stack runs this installation, and finds nothing of the checkout's."""
        stack.program = str(self.heldout)
        stack.env.pop("PYTHONPATH", None)
        others = [path for path in os.get_exec_path() if Path(path) != Path(sys.executable).parent]
        stack.env["PATH"] = os.pathsep.join(others)
        return stack


def visit_pages(sign_in_link, *more):
    """Signs in, and fetches the first page, `more`, and all that these link to. Returns the paths that were served."""
    site = urljoin(sign_in_link, "/").rstrip("/")
    with requests.Session() as browser:
        browser.trust_env = False
        pages = [sign_in(browser, sign_in_link), *(browser.get(site + path) for path in more)]
        links = {link for page in pages for link in re.findall(r'(?:href|src)="(/[^"#?]*)"', page.text)}
        pages += [browser.get(site + link) for link in sorted(links)]
    # An export that has nothing to hold answers 409.
    assert {page.url: page.status_code for page in pages if page.status_code not in (200, 409)} == {}
    return {page.url.removeprefix(site) for page in pages if page.ok}
