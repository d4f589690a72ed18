"""What is asked of every framework's adapter, on an example that runs as its authors published it."""

import hashlib
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pytest

from environments.episodes import Reply
from environments.graders.spec import GraderSpec
from environments.host.client import HostedEnvironment, play, repeat, solve
from environments.packages.archive import PACKAGE_SETTING, PACKAGES_INPUT, file_name
from environments.packages.locking import lock
from environments.packages.store import Store
from environments.splits import distinct_tasks
from recipes.compile import JobRequest, Settings
from recipes.definition import QUICKSTART, Prompt, TaskSource, find_recipe
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase
from runs.runtimes import bubblewrap
from runs.runtimes.egress import OPEN_VARIABLE, Proxy
from tests.support.commands import ROOT
from workers.host import open_hosts

CACHE = ROOT / ".tools" / "frameworks"
INPUTS = CACHE / "inputs"
# As a worker opens them, also where they have private addresses.
MIRRORS = open_hosts()
STORE = Store(CACHE / "heldout-packages", Proxy(MIRRORS, []))
# What a model is taken to need for a reply: 20 tokens at 200 a second, which few models reach.
REPLY_SECONDS = 0.1
MOST_OVERHEAD = 0.1


@dataclass(frozen=True)
class Package:
    sha256: str

    @property
    def archive(self):
        return INPUTS / PACKAGES_INPUT / file_name(self.sha256)

    @property
    def installed(self):
        return STORE.unpacked(self.archive, self.sha256)

    def settings(self, settings=None):
        return {PACKAGE_SETTING: self.sha256, **(settings or {})}


def checkout(name):
    """The repository in $HELDOUT_TEST_NAME_CHECKOUT. Without it the test is skipped."""
    variable = f"HELDOUT_TEST_{name.upper()}_CHECKOUT"
    if not os.environ.get(variable):
        pytest.skip(f"Name a checkout of {name} in {variable}.")
    return Path(os.environ[variable])


def install(*requirements, folder=None, python=None):
    """As `heldout environments install` makes it. It is kept in .tools for the next run."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file()) if folder else []
    contents = {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    known = CACHE / "known" / digest_of([requirements, contents, python])
    if not known.exists():
        for place in (known.parent, INPUTS / PACKAGES_INPUT):
            place.mkdir(parents=True, exist_ok=True)
        archive = known.with_suffix(".tar")
        package = Package(lock(requirements, archive, STORE, folder=folder and Path(folder), python=python).sha256)
        archive.rename(package.archive)
        known.write_text(package.sha256)
    return Package(known.read_text())


def hosted(package, adapter, name, settings=None):
    """Use it in `with`. Further inputs, such as a task set, go in `INPUTS`."""
    return HostedEnvironment(adapter, name, package.settings(settings), inputs=INPUTS, store=STORE)


def first_tasks(environment, count):
    return list(islice(distinct_tasks(environment.tasks(0)), count))


def run_in(package, script, given=None, *, readable=(), variables=None):
    """Runs Python source in the package's sandbox, with `given` as JSON on its standard input.

    This is for a framework's own runner. The last line that it prints is returned, read as JSON.
    """
    installed = package.installed
    with bubblewrap.ProxyPort(installed.proxy) as port:
        words = port.before([str(installed.python), "-c", script])
        command = installed.confined(words, readable=readable, variables=variables)
        options = {"input": json.dumps(given), "capture_output": True, "text": True}
        done = subprocess.run(command, env={}, pass_fds=[port.fileno()], **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def played_by(environment, tasks, player, max_turns=50):
    """`player(episode)` gives the next reply, as text or a `Reply`, from `episode.task` and `episode.messages`."""

    def players(going):
        return [Reply(said) if isinstance(said, str) else said for said in map(player, going)]

    return play(environment, tasks, players, max_turns)


def assert_scripted_passes(environment, tasks, player=None):
    """By default with the adapter's own scripted player. Returns the episodes."""
    episodes = played_by(environment, tasks, player) if player else solve(environment, tasks)
    assert episodes and all(each.ending.outcome is Outcome.PASSED for each in episodes), _endings(episodes)
    return episodes


def assert_silent_fails(environment, tasks, max_turns=5):
    """Fails, and is no error. Returns the episodes."""
    episodes = repeat(environment, tasks, Reply(""), max_turns)
    assert episodes and all(each.ending.outcome is Outcome.FAILED for each in episodes), _endings(episodes)
    return episodes


def assert_same_rewards(episodes, theirs):
    """`theirs` are the framework's own rewards for the same replies, in the same order."""
    assert [each.ending.reward for each in episodes] == pytest.approx(theirs, abs=1e-9), _endings(episodes)
    assert len(set(theirs)) > 1, "Rewards that are all alike prove nothing. Give it right and wrong replies."


def assert_overhead(name, ours, theirs, replies, rounds=3):
    """`ours()` and `theirs()` play the same episodes, of `replies` replies in all, and return their seconds.

    They take turns, and the quickest round of each counts. No model runs, so the time of one is added to both.
    """
    ours_seconds, their_seconds = map(min, zip(*((ours(), theirs()) for _ in range(rounds)), strict=True))
    added = (ours_seconds - their_seconds) / (their_seconds + replies * REPLY_SECONDS)
    print(
        f"\n{name}: {1000 * ours_seconds / replies:.2f} ms a reply, and {1000 * their_seconds / replies:.2f} ms in its "
        f"own runner. With {REPLY_SECONDS} s of a model for each, Heldout adds {added:.1%}."
    )
    assert added < MOST_OVERHEAD


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def assert_three_phases(package, adapter, name, settings=None, *, inputs=INPUTS, **prompt):
    """The real job with the real 135M model: two tasks on each side, and one step of two attempts.

    `package` may be None. `prompt` has fields of a recipe's, such as `max_turns`.
    """
    from tests.training.jobs import run

    recipe = find_recipe(QUICKSTART)
    settings = package.settings(settings) if package else settings or {}
    small = {"prompts_per_step": 1, "samples_per_prompt": 2, "skip_steps_without_contrast": False}
    changes = {
        "environment": TaskSource(adapter=adapter, name=name, label=name, settings=settings),
        "grader": GraderSpec(kind="environment"),
        "prompt": Prompt(**{"system": "", "max_new_tokens": 12, "max_turns": 2} | prompt),
        "trainer": recipe.trainer.model_copy(update=small),
    }
    request = JobRequest(
        recipe=recipe.model_copy(update=changes), mode="train_and_compare", settings=Settings(tasks=2, steps=1)
    )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(CACHE))
        patch.setenv(OPEN_VARIABLE, ",".join(MIRRORS))
        patch.setenv("HELDOUT_THREADS", "1")
        finished = run(Path(folder), request, inputs=inputs)
        failure = Path(folder, "failure")
        assert finished.status == 0, failure.read_text() if failure.exists() else "The job failed."
        finished.assert_manifest_matches_events()
        phases = {phase: finished.attempts(phase) for phase in (Phase.BASELINE, Phase.TRAINING, Phase.EVALUATION)}
    for phase, attempts in phases.items():
        assert len(attempts) == 2 and all(each.outcome != Outcome.ERROR for each in attempts), (phase, attempts)
    scored, trained = ({each.task_id for each in phases[phase]} for phase in (Phase.EVALUATION, Phase.TRAINING))
    assert not scored & trained
    print(f"\n{adapter} {name}: rewards", {str(phase): [each.reward for each in all] for phase, all in phases.items()})


def _endings(episodes):
    return [(str(each.ending.outcome), each.ending.reward, each.ending.reason) for each in episodes]
