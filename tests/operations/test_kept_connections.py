"""A web process keeps its connections, and checks each before a request without asking the server."""

import psycopg
from django.db import connection


def test_a_connection_that_the_server_has_ended_is_not_taken_for_usable(db):
    kept = connection.copy()
    try:
        kept.ensure_connection()
        assert kept.is_usable()
        with psycopg.connect(**kept.get_connection_params()) as other:
            other.execute("SELECT pg_terminate_backend(%s, 60000)", [kept.connection.info.backend_pid])
        assert not kept.is_usable()
    finally:
        kept.close()
