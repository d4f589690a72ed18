import pytest

from tests.routes.calls import MEMBER, OUTSIDER, OWNER, VIEWER
from tests.routes.world import build_world


@pytest.fixture
def people(owner, member, viewer, outsider):
    return {OWNER: owner, MEMBER: member, VIEWER: viewer, OUTSIDER: outsider}


@pytest.fixture
def world(people, api, receiver, monkeypatch):
    # No worker will answer a move.
    monkeypatch.setattr("recipes.queries.plays.ANSWER_SECONDS", 0)
    return build_world(people, api(people[OWNER]), receiver)
