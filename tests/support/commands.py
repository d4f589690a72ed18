"""The `heldout` command as a user's shell would start it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
HELDOUT = str(Path(sys.executable).with_name("heldout"))
# What tests/settings.py sets for pytest's own process.
_TESTS_OWN = ("DATABASE_URL", "DJANGO_SETTINGS_MODULE", "DJANGO_ALLOW_ASYNC_UNSAFE", "HELDOUT_SECRET_KEY")


def shell_environment(folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _TESTS_OWN}
    # The tests start hundreds of interpreters, and each would compile the project again.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return {**inherited, "HELDOUT_DATA_DIR": str(folder), "HELDOUT_WEB_PROCESSES": "1", **variables}


def run_command(*command, env, timeout=300, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=timeout, **options)


class Foreground(subprocess.Popen):
    """A command that runs until it is interrupted, in a process group of its own as under a terminal."""

    def __init__(self, *args, env, log, program=HELDOUT):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                [program, *map(str, args)],
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, condition, timeout=300):
        def reached():
            ended = self.poll() is not None
            value = condition()
            assert value or not ended, f"{self.args} ended with status {self.returncode}:\n{self.output}"
            return value

        return wait_until(reached, timeout, lambda: f"{self.args}, which printed:\n{self.output}")

    def ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)
