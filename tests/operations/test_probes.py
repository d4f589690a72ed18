import shutil

from django.db import OperationalError, connection
from django.db.migrations.recorder import MigrationRecorder

from console.operations import monitoring
from tests.evidence.builders import reported_run


def probe(client, path):
    response = client.get(path)
    return response.status_code, response.json()


def database_is_away(*_):
    raise OperationalError("connection to db.internal refused")


def test_without_its_database_a_console_is_alive_but_not_ready_and_only_the_log_says_why(
    marked_storage, client, caplog
):
    assert probe(client, "/readyz") == (200, {"ready": True, "database": True, "storage": True})
    with connection.execute_wrapper(database_is_away):
        assert probe(client, "/healthz") == (200, {"alive": True})
        assert probe(client, "/readyz") == (503, {"ready": False, "database": False, "storage": True})
    assert "db.internal" in caplog.text
    assert probe(client, "/readyz")[0] == 200


def test_not_ready_without_storage(db, client, temporary_storage):
    temporary_storage.rmdir()
    assert probe(client, "/readyz") == (503, {"ready": False, "database": True, "storage": False})


def test_not_ready_on_an_empty_mount_point(marked_storage, client, owner):
    reported_run(owner, [], log=b"A line.\n")
    shutil.rmtree(marked_storage)
    marked_storage.mkdir()
    assert probe(client, "/readyz") == (503, {"ready": False, "database": True, "storage": False})


def test_probes_and_scrapes_may_name_any_host_but_nothing_else_may(db, client, settings):
    settings.METRICS_TOKEN = "token"
    headers = {"Host": "10.1.2.3:8000", "Authorization": "Bearer token"}
    paths = ("/healthz", "/readyz", "/metrics", "/sign-in/", "/api/v1/public-key/")
    assert [client.get(path, headers=headers).status_code for path in paths] == [200, 200, 200, 400, 400]


def test_not_ready_until_the_migrations_are_applied(db, client):
    monitoring._require_migrations.cache_clear()
    recorder = MigrationRecorder(connection)
    recorder.record_unapplied("sessions", "0001_initial")
    assert probe(client, "/readyz")[1]["database"] is False
    recorder.record_applied("sessions", "0001_initial")
    assert probe(client, "/readyz")[0] == 200
