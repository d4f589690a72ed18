from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Result:
    """One figure of the console's and its target. Make it with the constructor for that kind of target."""

    work: str
    unit: str
    ours: float
    # What it is compared with, that one's figure, and the ratio that the target names.
    against: str | None
    baseline: float | None
    ratio: float | None
    target: str
    # None for a figure that has no target.
    met: bool | None

    @classmethod
    def at_least(cls, times: float, work: str, unit: str, ours: float, against: str, baseline: float) -> Self:
        """For a rate: ours is at least `times` the baseline's."""
        return cls(work, unit, ours, against, baseline, ours / baseline, f"≥ {times:g}×", ours >= times * baseline)

    @classmethod
    def faster(cls, times: float, work: str, unit: str, ours: float, against: str, baseline: float) -> Self:
        """For a duration: the baseline takes at least `times` as long."""
        target = f"≥ {times:g}× faster"
        return cls(work, unit, ours, against, baseline, baseline / ours, target, baseline >= times * ours)

    @classmethod
    def at_most(cls, times: float, work: str, unit: str, ours: float, against: str, baseline: float) -> Self:
        """For a duration, memory or a count: ours is at most `times` the baseline's."""
        return cls(work, unit, ours, against, baseline, ours / baseline, f"≤ {times:g}×", ours <= times * baseline)

    @classmethod
    def under(cls, limit: float, work: str, unit: str, ours: float) -> Self:
        return cls(work, unit, ours, None, None, None, f"< {limit:g} {unit}", ours < limit)
