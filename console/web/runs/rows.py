from dataclasses import dataclass, field
from typing import Any

from django.utils.functional import cached_property

from console.templatetags.figures import words
from console.web.runs.layout import can_change
from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import Phase
from runs.queries.comparison import original_trust
from runs.queries.flags import flags_of
from runs.queries.progress import PhaseProgress, main_progress, seconds_left, tallies_of

_FLAG_WORDS = {"silent": "silent", "not_finite": "NaN", "near_limit": "near limit"}
_LATEST_FIRST = [phase.value for phase in reversed(Phase)]


@dataclass
class RunRow:
    """A run as a list shows it. It should come from `runs_of`, which loads what these read."""

    run: Run
    config: list[str | None] = field(default_factory=list)

    @cached_property
    def flags(self) -> list[str]:
        return [_FLAG_WORDS[flag.code] for flag in flags_of(self.run)]

    @cached_property
    def phase(self) -> PhaseProgress | None:
        """The furthest phase that has reported."""
        return next((each for each in reversed(main_progress(self.run)) if each.tally), None)

    @property
    def tally(self) -> PhaseTally | None:
        """Of the latest phase that has reported, without working out what was planned for it."""
        tallies = tallies_of(self.run)
        return next((tallies[phase] for phase in _LATEST_FIRST if phase in tallies), None)

    @cached_property
    def seconds_left(self) -> float | None:
        return seconds_left(self.run)

    @cached_property
    def comparison(self) -> dict[str, Any] | None:
        return self.run.evidence.comparison if hasattr(self.run, "evidence") else None

    @property
    def verdict(self) -> str | None:
        verdict = self.comparison and self.comparison["verdict"]
        return verdict if verdict and verdict != "unavailable" else None

    @property
    def trust(self) -> str:
        trusts = (self.comparison and self.comparison["trust"], original_trust(self.run))
        return ", ".join(words(trust).lower() for trust in trusts if trust)

    @property
    def why_no_verdict(self) -> str:
        if self.comparison is None:
            return "pending" if can_change(self.run) else "none"
        return "none" if self.comparison["reason"] == "not_finished" else self.comparison["reason"]
