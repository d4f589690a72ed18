"""Finds a team's endpoints, and pins them and other judges for a recipe or a launch."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from environments.adapters.hosts import ENDPOINT_HOSTS, AddressRefused, allowed_address
from environments.graders.spec import GraderSpec, JudgePart
from recipes.definition import Teaching
from recipes.hub import pinned_model
from runs.protocol.endpoints import EndpointSpec, endpoint_name
from teams.models import Endpoint, Membership, Team
from teams.refusals import Conflict, Refused

# What a judge may cost in one play of Try it, and by default in a grader check.
TRIAL_LIMIT = Decimal(1)


def endpoints_of(team: Team) -> QuerySet[Endpoint]:
    return team.endpoints.order_by("name")


def get_endpoint(member: Membership, name: str) -> Endpoint:
    return get_object_or_404(member.team.endpoints, name=name)


def pinned_endpoint(team: Team, model: str, field: str) -> EndpointSpec:
    """`model` is `endpoint:NAME`. Put the result in `RunSpec.endpoints`, and the job can chat with it."""
    name = endpoint_name(model) or ""
    endpoint = team.endpoints.filter(name=name).first()
    if endpoint is None:
        known = ", ".join(endpoints_of(team).values_list("name", flat=True))
        advice = f"It has {known}." if known else "Add it on the team's Endpoints page."
        raise Refused(f"The team has no endpoint named {name!r}. {advice}", field)
    try:
        allowed_address(endpoint.url, ENDPOINT_HOSTS)
    except AddressRefused as refusal:
        raise Refused(str(refusal), field) from None
    return EndpointSpec.model_validate(endpoint, from_attributes=True)


def pinned_judges(team: Team, grader: GraderSpec) -> GraderSpec:
    """With each judge's revision, so that a qualification holds for the judges that it tried."""
    parts = [
        _pinned_judge(team, part, f"grader.parts.{index}") if isinstance(part, JudgePart) else part
        for index, part in enumerate(grader.parts)
    ]
    return grader.model_copy(update={"parts": parts})


def _pinned_judge(team: Team, part: JudgePart, field: str) -> JudgePart:
    pins: dict[str, Any] = {"revisions": {}, "gated": False}
    for key in ("model", "held_out_model"):
        if (name := getattr(part, key)) and endpoint_name(name) is not None:
            pins["revisions"][name] = pinned_endpoint(team, name, f"{field}.{key}").model
        elif name:
            hub_id, _, revision = name.partition("@")
            model = pinned_model(team, hub_id, revision or part.revisions.get(name), f"{field}.{key}")
            pins[key], pins["revisions"][model.id], pins["gated"] = (
                model.id,
                model.revision,
                pins["gated"] or model.gated,
            )
    return part.model_copy(update=pins)


def judge_endpoints(team: Team, graders: Iterable[GraderSpec]) -> list[EndpointSpec]:
    """Those of pinned graders."""
    pins = {each for grader in graders for part in grader.judges for each in part.revisions.items()}
    return [_unchanged(team, "judge", name, model) for name, model in sorted(pins) if endpoint_name(name)]


def teacher_endpoints(team: Team, tables: Iterable[Teaching]) -> list[EndpointSpec]:
    return [_unchanged(team, "teacher", each.teacher, each.served) for each in tables if each.teacher and each.served]


def _unchanged(team: Team, role: str, name: str, model: str) -> EndpointSpec:
    found = pinned_endpoint(team, name, "recipe")
    if found.model != model:
        sentence = f"The recipe's {role} was {model}, but {name} now serves {found.model}."
        raise Conflict(f"{sentence} Save the recipe again, and qualify it.", "recipe")
    return found
