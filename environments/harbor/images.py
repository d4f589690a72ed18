"""The Docker image that a task runs in."""

import io
import tarfile
import threading

from environments.harbor.task import Files, HarborTask
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from runs.protocol.digests import digest_of

REPOSITORY = "heldout-task"
NEEDS_DOCKER = "Its Dockerfile does more than copy files, so it needs the Docker sandbox."
# The rollouts of a group start together, and would all build the same image.
_BUILDING = threading.Lock()


def image_for(task: HarborTask, spec: SandboxSpec) -> str | None:
    if spec.kind == "docker":
        return task.image or (_built(task.build) if task.build else spec.image)
    if task.build:
        raise SandboxError(NEEDS_DOCKER)
    return None


def _built(context: Files) -> str:
    from runs.runtimes.container import build_image

    tag = f"{REPOSITORY}:{digest_of({path: file.model_dump(mode='json') for path, file in context.items()})[:32]}"
    with _BUILDING:
        build_image(tag, _tar(context), SandboxError)
    return tag


def _tar(files: Files) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, file in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(file.content), 0o755 if file.executable else 0o644
            tar.addfile(member, io.BytesIO(file.content))
    buffer.seek(0)
    return buffer
