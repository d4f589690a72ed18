"""Schemathesis against the API in this process. No worker runs, so a launch that it makes starts nothing."""

import logging
import os
import socket
import subprocess
from collections import defaultdict
from unittest import mock

import pydantic.json_schema
import pytest
import schemathesis
from django.core.management import call_command
from django.core.signals import request_finished, request_started
from django.core.wsgi import get_wsgi_application
from django.db import close_old_connections, transaction
from drf_spectacular.drainage import reset_generator_stats
from hypothesis import HealthCheck, Phase, given, seed
from hypothesis import settings as hypothesis_settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.core.control import SkipTest
from schemathesis.specs.openapi import checks

from teams.actions.credentials import create_token
from tests.routes.calls import OWNER, filled
from tests.routes.table import CALLS

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
SEED = int(os.environ.get("HELDOUT_TEST_FUZZ_SEED", 0))
EXAMPLES = int(os.environ.get("HELDOUT_TEST_FUZZ_EXAMPLES", 3))

schemathesis.serializer.alias("application/zip", "application/octet-stream")
schemathesis.serializer.alias("application/x-ndjson", "text/plain")


@pytest.fixture
def operations(world, caplog):
    """Each operation of the schema, with the table's rows for it."""
    caplog.set_level(logging.ERROR, "django.request")
    # These would close the connection that holds the test's transaction.
    signals = (request_started, request_finished)
    for signal in signals:
        signal.disconnect(close_old_connections)
    schema = schemathesis.openapi.from_wsgi("/api/v1/schema/", get_wsgi_application())
    # Otherwise half of the invalid requests would only lack a token.
    schema.config.generation.update(with_security_parameters=False)
    yield [(result.ok(), _rows_of(result.ok(), world[OWNER])) for result in schema.get_all_operations()]
    for signal in signals:
        signal.connect(close_old_connections)


@pytest.fixture
def send(owner):
    headers = {"Authorization": f"Bearer {create_token(owner, 'tests')[1]}"}

    def checked(case):
        with transaction.atomic():
            response = case.call(headers=headers)
            transaction.set_rollback(True)
        case.validate_response(response, checks=CHECKS)
        return response

    return checked


def _rows_of(operation, values):
    return [
        call
        for call in CALLS
        if call.method == operation.method.upper()
        and call.url(values).partition("?")[0]
        == operation.path.format_map(defaultdict(lambda: None, call.parameters(values)))
    ]


def test_the_schema_is_valid_and_generated_without_warnings(tmp_path):
    reset_generator_stats()
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yaml")
    assert "/api/v1/runs/" in (tmp_path / "schema.yaml").read_text()


def test_no_two_models_share_a_name_in_the_schema(tmp_path):
    """The library keeps the first of them, with no warning."""
    fields, describe = defaultdict(set), pydantic.json_schema.model_json_schema

    def record(model, **options):
        schema = describe(model, **options)
        for name, each in {model.__name__: schema, **schema.get("$defs", {})}.items():
            fields[name].add(frozenset(each.get("properties", ())))
        return schema

    with mock.patch.object(pydantic.json_schema, "model_json_schema", record):
        call_command("spectacular", "--file", tmp_path / "schema.yaml")
    assert "Limits" in fields and [name for name, shapes in fields.items() if len(shapes) > 1] == []


def test_every_operations_success_matches_the_schema(operations, world, send):
    """Random requests rarely succeed, so the table's requests stand for those that do."""
    values = world[OWNER]
    for operation, rows in operations:
        assert rows, f"The table has no row for {operation.label}."
        for call in rows:
            parts = {"path_parameters": call.parameters(values), "query": filled(call.query, values)}
            if call.body is not None:
                parts |= {"body": filled(call.body, values), "media_type": operation.body[0].media_type}
            status, refusal = send(operation.Case(**parts)).status_code, call.status_for(OWNER)
            assert status == refusal if refusal else status < 300, operation.label


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_generated_requests_get_no_server_error_and_no_undocumented_answer(operations, world, send, settings, mode):
    settings.WEBHOOK_HOSTS = []
    refuse = mock.Mock(side_effect=AssertionError("A request reached outside this process."))
    with (
        # A generated name of a model or a dataset may be a valid one.
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        mock.patch.multiple(socket.socket, connect=refuse, connect_ex=refuse),
        mock.patch.object(socket, "getaddrinfo", refuse),
        mock.patch.object(subprocess.Popen, "__init__", refuse),
    ):
        for operation, rows in operations:
            _fuzz(operation, mode, rows[0].parameters(world[OWNER]), send)
    refuse.assert_not_called()


def _fuzz(operation, mode, real, send):
    # A random id is a 404 before anything else is read, so ids are the team's own.
    ids = {name: value for name, value in real.items() if name.endswith("_id")}

    @seed(SEED)
    @hypothesis_settings(
        max_examples=EXAMPLES, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(operation.as_strategy(mode, path_parameters=ids or None))
    def check(case):
        send(case)

    try:
        check()
    except (Unsatisfiable, SkipTest):
        # An operation that takes nothing, or any text, has no invalid request.
        assert mode.is_negative, f"No valid request could be made for {operation.label}."
