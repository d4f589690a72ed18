"""Fixtures for tests of a console that runs in processes of its own."""

import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from console.services.postgres import bundled_binaries
from tests.support.commands import ROOT, run_command, shell_environment
from tests.support.stack import Stack

REDIS_PROGRAMS = ("redis-server", "valkey-server")


class Consoles:
    """Makes stacks, and keeps those that are in use."""

    def __init__(self, root):
        self.root = root
        self.in_use = []
        self._numbers = itertools.count()

    def make(self, *args, env=None, embedded=False, fresh=False, folder=None):
        folder = folder or self.root / f"data{next(self._numbers)}"
        if embedded:
            bare = {"PATH": self._path_without_redis(), "HELDOUT_POSTGRES_BIN": str(bundled_binaries()[0])}
            env = bare | (env or {})
        elif not any(map(shutil.which, REDIS_PROGRAMS)):
            pytest.fail("These tests need redis-server on PATH; `make test` installs it.")
        if not (embedded or fresh):
            shutil.copytree(self._migrated_cluster(), folder / "postgres")
        self.in_use.append(Stack(folder, args, env))
        return self.in_use[-1]

    def destroy(self, stack):
        self.in_use.remove(stack)
        stack.destroy()

    def _migrated_cluster(self):
        """Copying it is much quicker than creating and migrating a database for each stack."""
        folder = self.root / "migrated"
        if not folder.exists():
            migrated = run_command(
                sys.executable, ROOT / "manage.py", "migrate", "--skip-checks", env=shell_environment(folder)
            )
            if migrated.returncode:
                shutil.rmtree(folder, ignore_errors=True)
                pytest.fail(migrated.stderr)
        return folder / "postgres"

    def _path_without_redis(self):
        links = self.root / "bin"
        if not links.exists():
            links.mkdir()
            folders = [Path(name) for name in os.get_exec_path() if Path(name).is_dir()]
            programs = {program.name: program for folder in reversed(folders) for program in folder.iterdir()}
            for name in programs.keys() - set(REDIS_PROGRAMS):
                (links / name).symlink_to(programs[name])
        return str(links)


@pytest.fixture(scope="session")
def consoles():
    with tempfile.TemporaryDirectory(prefix="heldout-live-") as root:
        consoles = Consoles(Path(root).resolve())
        yield consoles
        for stack in list(consoles.in_use):
            consoles.destroy(stack)


@pytest.fixture(scope="session")
def stack(consoles):
    """One console for all tests that break nothing. Other tests' runs are in it too."""
    return consoles.make("--slots", "4").start()


@pytest.fixture
def new_stack(consoles):
    """`new_stack(*options of up, env={})` is a console for this test alone, not yet started.

    `fresh=True` has no database yet. `embedded=True` is fresh too, and finds neither Redis nor the system's Postgres.
    """
    made = []

    def make(*args, **options):
        made.append(consoles.make(*args, **options))
        return made[-1]

    yield make
    for stack in made:
        consoles.destroy(stack)


@pytest.fixture
def start_stack(new_stack):
    """Like `new_stack`, and started."""
    return lambda *args, **options: new_stack(*args, **options).start()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (consoles := getattr(item, "funcargs", {}).get("consoles")):
        report.sections += [(f"Logs of {stack.folder}", stack.logs()) for stack in consoles.in_use]
    return report
