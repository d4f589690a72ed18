import os

import psycopg
from django.db import connection

from console.services import stack
from console.services.folder import DataFolder
from console.services.servers import Endpoint
from console.services.supervision import ServiceManager
from teams.actions.credentials import find_token


def test_a_start_outlasts_the_loss_of_its_database_connection(transactional_db, tmp_path, monkeypatch):
    monkeypatch.setattr(stack, "DATABASE_WAIT_SECONDS", 0)
    connection.ensure_connection()
    with psycopg.connect(os.environ["DATABASE_URL"]) as other:
        other.execute("SELECT pg_terminate_backend(%s, 60000)", [connection.connection.info.backend_pid])
    with (tmp_path / "lock").open("w") as lock:
        opened = stack._open(ServiceManager(DataFolder(tmp_path)), Endpoint("127.0.0.1", 8000), lock)
    assert find_token(opened.token).membership.role == "owner"
