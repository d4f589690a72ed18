"""Real harnesses, installed once in .tools."""

import subprocess
import sys

from environments.harnesses.check import SCRIPTED_WINDOW, check_task, scripted_policy
from environments.harnesses.definition import HarnessPlan
from environments.harnesses.engine import RolloutSpec
from environments.harnesses.install import installed
from environments.harnesses.runner import open_runner
from scripts.install_harnesses import FOLDER
from tests.support.commands import ROOT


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
