"""Packages: Python environments for other frameworks' libraries."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from heldout.api.requests import POLL_SECONDS, Requests
from heldout.api.types import Json
from heldout.errors import HeldoutError


class Packages(Requests):
    def packages(self) -> list[Json]:
        return list(self.rows("packages/"))

    def install_package(self, requirements: Sequence[str] | str = (), **fields: Any) -> Json:
        """Waits for the package. `fields` are the API's, such as `source={"git_url": ...}` and `spending_limit`."""
        listed = [requirements] if isinstance(requirements, str) else list(requirements)
        return self.wait_for_package(self.post("package-installs/", {"requirements": listed, **fields})["run"])

    def wait_for_package(self, run_id: str) -> Json:
        """What that install makes."""
        while not self.get(f"runs/{run_id}/")["concluded_at"]:
            if self.get(f"package-installs/{run_id}/")["status"] in ("failed", "stopped", "lost"):
                break
            time.sleep(POLL_SECONDS)
        install = self.get(f"package-installs/{run_id}/")
        if install["package"] is None:
            raise HeldoutError(f"Nothing was installed. {install['reason'] or ''}".strip())
        return install["package"]
