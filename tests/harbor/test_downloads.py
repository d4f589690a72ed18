"""What is copied out of a task's containers. A stand-in for Harbor's environment does the copying."""

import asyncio
import os
from contextvars import copy_context

from environments.harbor.host.session import Confined, current


class Copying:
    async def service_download_file(self, source_path, target_path, *, service):
        target_path.symlink_to(source_path)

    async def service_download_dir(self, source_dir, target_dir, *, service, exclude=()):
        target_dir.mkdir()
        (target_dir / "result").write_text("kept")
        (target_dir / "link").symlink_to(source_dir)
        os.mkfifo(target_dir / "pipe")

    service_download_dir_with_exclusions = service_download_dir


def test_links_and_pipes_from_a_sidecar_are_removed(tmp_path):
    (private := tmp_path / "private").write_text("the worker's")
    (context := copy_context()).run(current.set, None)
    environment = context.run(type("Environment", (Confined, Copying), {}))
    asyncio.run(environment.service_download_file(private, tmp_path / "file", service="db"))
    asyncio.run(environment.service_download_dir(private, tmp_path / "all", service="db"))
    some = {"source_dir": private, "target_dir": tmp_path / "some", "exclude": ["*.log"], "service": "db"}
    asyncio.run(environment.service_download_dir_with_exclusions(**some))
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"private", "all", "all/result", "some", "some/result"}
