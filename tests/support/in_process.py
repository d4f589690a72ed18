"""Fixtures for tests that call the console inside pytest's own process, on a real Postgres."""

import os
import shutil

import pytest
from django.conf import settings
from django.test import Client
from rest_framework.test import APIClient

from console.services.folder import DataFolder
from console.services.postgres import Postgres
from console.services.supervision import ServiceManager
from teams.actions.credentials import create_token
from teams.models import Membership, Role, Team, User


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """pytest-django asks for this before it creates the test database."""
    if os.environ.get("HELDOUT_TEST_DATABASE_URL"):
        yield
        return
    with ServiceManager(DataFolder.locate()) as services:
        services.start(Postgres(services.folder))
        services.wait_until_ready()
        yield


@pytest.fixture(autouse=True)
def temporary_storage():
    """The folder behind `default_storage`, here and in any process the test starts. It is emptied afterwards."""
    folder = settings.MEDIA_ROOT
    folder.mkdir(exist_ok=True)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _join(team, username, role):
    return Membership.objects.create(user=User.objects.create_user(username), team=team, role=role)


@pytest.fixture
def team(db):
    return Team.objects.create(name="lab", is_operator=True)


@pytest.fixture
def owner(team):
    return _join(team, "owner", Role.OWNER)


@pytest.fixture
def member(team):
    return _join(team, "member", Role.MEMBER)


@pytest.fixture
def viewer(team):
    return _join(team, "viewer", Role.VIEWER)


@pytest.fixture
def outsider(team):
    """The owner of another team, which is not the operator's."""
    return _join(Team.objects.create(name="elsewhere"), "outsider", Role.OWNER)


@pytest.fixture
def api(db):
    """`api(member)` is a client with that member's token, which sends JSON; `api()` has no token."""

    def client_for(membership=None):
        client = APIClient()
        client.default_format = "json"
        if membership:
            client.credentials(HTTP_AUTHORIZATION=f"Bearer {create_token(membership, 'tests')[1]}")
        return client

    return client_for


@pytest.fixture
def web(db):
    """`web(member)` is a client for pages, signed in as that member's user."""

    def client_for(membership):
        client = Client()
        client.force_login(membership.user, backend="django.contrib.auth.backends.ModelBackend")
        return client

    return client_for
