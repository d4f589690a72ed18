"""The Docker image that a task runs in."""

import io
import os
import tarfile
import threading
from contextlib import closing

from environments.harbor.task import Files, HarborTask
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from runs.protocol.digests import digest_of

REPOSITORY = "heldout-task"
BUILD_SECONDS = 1800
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
    import docker
    from docker.errors import DockerException

    tag = f"{REPOSITORY}:{digest_of({path: file.model_dump(mode='json') for path, file in context.items()})[:32]}"
    try:
        with _BUILDING, closing(docker.from_env(timeout=BUILD_SECONDS)) as engine:
            if not engine.images.list(name=tag):
                network = os.environ.get("HELDOUT_DOCKER_NETWORK", "none")
                engine.images.build(
                    fileobj=_tar(context), custom_context=True, tag=tag, forcerm=True, network_mode=network
                )
    except (DockerException, OSError) as error:
        raise SandboxError(f"Its image could not be built: {str(error).rstrip('.')}.") from None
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
