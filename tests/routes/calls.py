"""The vocabulary of the table of routes."""

from dataclasses import dataclass, field
from functools import cache, partial

from django.urls import URLResolver, get_resolver, reverse

ANYONE, VIEWER, MEMBER, OWNER = "anonymous", "viewer", "member", "owner"
RANKS = [ANYONE, VIEWER, MEMBER, OWNER]
# The owner of another team.
OUTSIDER = "outsider"
# An address with one of these names something of the team's.
TEAM_PARAMETERS = {"run_id", "sweep_id", "draft_id", "play_id", "member_id", "invitation_id", "token_id", "webhook_id"}
TEAM_PARAMETERS |= {"task_set_id", "grader_id", "package_id", "check_id", "view_id", "endpoint_name", "sha256"}


@dataclass(frozen=True)
class Call:
    """A request that succeeds for `least`, and for every role above it.

    A parameter of the address takes the value of that name in `world.py`, or of the name that `at` maps it to.
    In `body` and `query`, "$name" stands for a value too. `expect` gives the status for an actor who is an exception.
    """

    method: str
    route: str
    least: str = VIEWER
    body: object = None
    query: dict = field(default_factory=dict)
    at: dict = field(default_factory=dict)
    expect: dict = field(default_factory=dict)

    @property
    def is_api(self):
        return self.route.startswith("api:")

    def parameters(self, values):
        return {name: values[self.at.get(name, name)] for name in all_routes()[self.route]}

    def url(self, values):
        return reverse(self.route, kwargs=self.parameters(values), query=filled(self.query, values))

    def status_for(self, actor):
        """The status that refuses this actor, or None if the request is theirs to make."""
        if actor in self.expect:
            return self.expect[actor]
        if actor == OUTSIDER:
            return 404 if TEAM_PARAMETERS & all_routes()[self.route] else None
        if RANKS.index(actor) >= RANKS.index(self.least):
            return None
        return 401 if actor == ANYONE else 403


get, post, put, patch, delete = (partial(Call, method) for method in ("GET", "POST", "PUT", "PATCH", "DELETE"))


def filled(template, values):
    if isinstance(template, dict):
        return {key: filled(value, values) for key, value in template.items()}
    if isinstance(template, str) and template.startswith("$"):
        value = values[template[1:]]
        return value() if callable(value) else value
    return template


@cache
def all_routes():
    """Each route's name, and the parameters of its address."""
    routes = list(_routes(get_resolver().url_patterns, "", frozenset()))
    assert len(dict(routes)) == len(routes), "Two routes have one name, so the table cannot tell them apart."
    return dict(routes)


def _routes(patterns, namespace, inherited):
    for pattern in patterns:
        parameters = inherited | set(pattern.pattern.regex.groupindex)
        if isinstance(pattern, URLResolver):
            inner = f"{namespace}{pattern.namespace}:" if pattern.namespace else namespace
            yield from _routes(pattern.url_patterns, inner, parameters)
        else:
            yield f"{namespace}{pattern.name or pattern.pattern}", parameters
