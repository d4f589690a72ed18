"""Finds a team's endpoints, and pins them for a launch."""

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from environments.adapters.hosts import ENDPOINT_HOSTS, AddressRefused, allowed_address
from runs.protocol.endpoints import EndpointSpec, endpoint_name
from teams.models import Endpoint, Membership, Team
from teams.refusals import Refused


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
