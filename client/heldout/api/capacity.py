"""Where runs execute, and how much of that a team may use."""

from __future__ import annotations

from typing import Any

from heldout.api.requests import Requests
from heldout.api.types import Json
from heldout.errors import HeldoutError
from heldout.reporting import to_json


class Capacity(Requests):
    def clusters(self) -> list[Json]:
        """With their prices, and what runs and waits on each."""
        return list(self.rows("clusters/"))

    def quotas(self) -> list[Json]:
        """With what is in use. Owners of the operator's team get every team's."""
        return list(self.rows("quotas/"))

    def set_quota(self, team: str, **limits: Any) -> Json:
        """`team` is a name or an id. `limits` are `monthly_spending`, `gpus` and `runs`, and None removes one."""
        found = next((each["team"] for each in self.quotas() if team in (each["team"], each["team_name"])), None)
        if found is None:
            raise HeldoutError(f"This token sees no team {team!r}. `heldout quota ls` lists those that it does.")
        return self.send("PATCH", f"quotas/{found}/", to_json(limits).encode(), "application/json")
