from dataclasses import dataclass, field
from decimal import Decimal

from recipes.models import ManagedRun, Sweep
from recipes.requests import Launch, Limits
from runs.models import Run
from runs.protocol.vocabulary import RunKind
from teams.models import Membership
from teams.refusals import Refused


@dataclass(frozen=True)
class Estimate:
    """Worker time and cost over all of a launch's runs."""

    seconds: float
    cost: Decimal
    price_per_hour: Decimal
    # The hardware on which the qualification measured the speeds.
    hardware: str
    # How many finished runs on that hardware it comes from. With none, it comes from the qualification.
    finished_runs: int


@dataclass
class Plan:
    """What a launch would create, with nothing saved."""

    # The run that was asked for comes first; its controls and its qualification follow.
    runs: list[Run] = field(default_factory=list)
    managed: list[ManagedRun] = field(default_factory=list)
    sweep: Sweep | None = None
    problems: list[Refused] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    estimate: Estimate | None = None
    # The held-out tasks that a comparison would have, where that is known.
    compared_tasks: int | None = None


def spending_limit_of(member: Membership, launch: Limits) -> Decimal | None:
    return launch.spending_limit or member.team.default_spending_limit


def described_run(kind: RunKind, launch: Launch, default_name: str) -> Run:
    return Run(
        kind=kind,
        request=launch.model_dump(mode="json", exclude_unset=True),
        name=launch.name or default_name[:200],
        tags=list(dict.fromkeys(launch.tags)),
        notes=launch.notes,
    )
