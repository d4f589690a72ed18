"""Puts a run's code in its work folder, and records exactly what it was."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import heldout
from runs.protocol.vocabulary import Runtime
from runs.runtimes.archives import unpack
from runs.runtimes.egress import local_proxy
from runs.runtimes.environment import PROXIES, host_variables, inherited
from runs.runtimes.files import stamp_of, walk
from runs.runtimes.folder import Assignment, JobError, RunFolder, write_whole
from runs.runtimes.processes import RUN_VARIABLE

TOKEN_SECRET = "GIT_TOKEN"
_CREDENTIALS = f'credential.helper=!f() {{ echo username=oauth2; echo "password=${TOKEN_SECRET}"; }}; f'


def place_client(folder: RunFolder) -> None:
    """A copy, because the folder that holds the installed client may hold all of the console too."""
    source = Path(heldout.__file__).parent
    shutil.copytree(source, folder.client / source.name, ignore=shutil.ignore_patterns("__pycache__"))


def place_code(assignment: Assignment, folder: RunFolder, secrets: dict[str, str]) -> dict[str, Any] | None:
    provenance = _fetch_code(assignment, folder, secrets)
    write_whole(folder.code_listing, json.dumps({path: stamp_of(status) for path, status in walk(folder.work)}))
    return provenance


def _fetch_code(assignment: Assignment, folder: RunFolder, secrets: dict[str, str]) -> dict[str, Any] | None:
    code = assignment.spec.code
    if code and code.archive:
        unpack(folder.archive, folder.work, assignment.disk_mb)
        folder.archive.unlink()
        return {"archive": code.archive.path, "sha256": code.archive.sha256}
    if code and code.git_url:
        with ExitStack() as stack:
            git = _Git(folder.work, _git_environment(assignment, secrets, stack))
            commit = git.check_out(code.git_url, code.git_ref or "HEAD")
        return {"git_url": code.git_url, "git_ref": code.git_ref, "commit": commit}
    return None


def _git_environment(assignment: Assignment, secrets: dict[str, str], stack: ExitStack) -> dict[str, str]:
    environment = host_variables() | {RUN_VARIABLE: str(assignment.run_id), "GIT_TERMINAL_PROMPT": "0"}
    if TOKEN_SECRET in secrets:
        environment[TOKEN_SECRET] = secrets[TOKEN_SECRET]
    if assignment.spec.runtime == Runtime.PROCESS and not (assignment.spec.code and assignment.spec.code.confined):
        rights = inherited("HOME", "SSH_AUTH_SOCK", *PROXIES)
        return environment | rights | {"GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file"}
    # Git runs outside the sandbox, so it gets no more than the sandbox would: no files, keys or private addresses.
    proxy = stack.enter_context(local_proxy(assignment))
    return environment | proxy | {"GIT_ALLOW_PROTOCOL": "https:http", "GIT_CONFIG_NOSYSTEM": "1"}


class _Git:
    def __init__(self, work: Path, environment: dict[str, str]) -> None:
        self._work = work
        self._environment = environment

    def check_out(self, url: str, ref: str) -> str:
        self._run("init", "--quiet")
        try:
            self._run("fetch", "--quiet", "--depth=1", "--", url, ref)
            commit = self._run("rev-parse", "FETCH_HEAD^{commit}")
        except JobError:
            # Only a whole history resolves a shortened hash, and some servers serve nothing less.
            self._run("fetch", "--quiet", "--tags", "--", url, "+HEAD:refs/remotes/origin/HEAD", "+refs/heads/*:refs/*")
            commit = self._resolve("origin" if ref == "HEAD" else ref)
        self._run("checkout", "--quiet", "--detach", commit)
        return commit

    def _resolve(self, ref: str) -> str:
        try:
            return self._run("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except JobError:
            raise JobError(f"The repository has no branch, tag or commit named {ref!r}.") from None

    def _run(self, *arguments: str) -> str:
        options = ["-c", _CREDENTIALS] if TOKEN_SECRET in self._environment else []
        try:
            done = subprocess.run(
                ["git", *options, *arguments],
                cwd=self._work,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except FileNotFoundError:
            raise JobError("This worker has no git, so it cannot fetch the code. Upload an archive instead.") from None
        if done.returncode:
            cause = " ".join(done.stderr.decode(errors="replace").split())[:500].rstrip(".")
            raise JobError(f"The code could not be fetched with git: {cause}.")
        return done.stdout.decode().strip()
