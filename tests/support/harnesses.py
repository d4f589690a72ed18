"""Real harnesses, installed once in .tools, and a Docker image in which they can run."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from environments.harnesses.check import SCRIPTED_WINDOW, check_task, scripted_policy
from environments.harnesses.definition import HarnessPlan
from environments.harnesses.engine import RolloutSpec
from environments.harnesses.install import installed
from environments.harnesses.runner import open_runner
from scripts.install_harnesses import FOLDER
from tests.support.commands import ROOT
from tests.support.docker_engine import IMAGE

GLIBC = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")


def harness_folder_with(folder, *names):
    """A value for HELDOUT_HARNESSES. The programs are shared, and the definitions and checks are its own."""
    subprocess.run([sys.executable, "-m", "scripts.install_harnesses", *names], cwd=ROOT, check=True)
    folder.mkdir(exist_ok=True)
    (folder / "programs").symlink_to(FOLDER / "programs")
    return folder


def play(name, policy=scripted_policy, tasks=None, window=SCRIPTED_WINDOW, **plan):
    trials = [RolloutSpec(task, installed(name)) for task in tasks or [check_task()]]
    with open_runner(HarnessPlan(evaluation=[name], **plan), window) as runner:
        return runner.play(trials, policy)


def image_with_bash(engine):
    """The tests' BusyBox image, with the host's bash and C library."""
    bash = shutil.which("bash")
    linked = re.findall(r"/\S+", subprocess.run(["ldd", bash], capture_output=True, text=True, check=True).stdout)
    libraries = next(Path(path).parent for path in linked if "/libc.so" in path)
    files = {"/bin/bash": bash} | {path: path for path in (*linked, *(str(libraries / name) for name in GLIBC))}
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", dereference=True) as tar:
        for target, source in files.items():
            tar.add(source, target.lstrip("/"))
    container = engine.containers.create(IMAGE, ["true"], network_mode="none")
    container.put_archive("/", data.getvalue())
    container.commit("heldout-tests", "bash")
    container.remove()
    return "heldout-tests:bash"
