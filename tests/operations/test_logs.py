import json
import logging
import os
import sys
import uuid

from console.operations.json_log import JsonFormatter
from tests.support.commands import HELDOUT, run_command

RUN = str(uuid.uuid4())
FAILS = f"""
import django, logging
django.setup()
try:
    1 / 0
except ZeroDivisionError:
    logging.getLogger("workers.host").exception("Run %s said %s", "{RUN}", 'a "line"\\nand another \\udc80')
"""


def test_a_record_is_one_line_of_json_with_its_run_and_its_exception():
    logged = run_command(sys.executable, "-c", FAILS, env={**os.environ, "HELDOUT_LOG_FORMAT": "json"})
    [line] = map(json.loads, logged.stderr.splitlines())
    assert (line["level"], line["logger"], line["run"]) == ("error", "workers.host", RUN)
    assert line["message"].endswith('a "line"\nand another \udc80')
    assert "ZeroDivisionError" in line["exception"]


def test_an_unknown_format_is_named():
    refused = run_command(HELDOUT, "worker", env={**os.environ, "HELDOUT_LOG_FORMAT": "xml"})
    assert (refused.returncode, refused.stderr) == (1, "HELDOUT_LOG_FORMAT must be plain or json; got 'xml'.\n")


def test_requests_are_logged_by_route_so_that_no_key_is(db, client, settings, caplog):
    settings.LOG_REQUESTS = True
    caplog.set_level(logging.INFO)
    client.get(f"/api/v1/runs/{RUN}/?q=private")
    client.get("/sign-in/private/")
    lines = [JsonFormatter().format(record) for record in caplog.records if record.name.endswith(".monitoring")]
    first, second = map(json.loads, lines)
    assert (first["method"], first["route"], first["status"], first["run"]) == ("GET", "api:run", 401, RUN)
    assert (second["route"], "private" in "".join(lines)) == ("sign-in-link", False)


def test_a_refused_link_leaves_no_key_in_the_log(stack):
    for path in ("sign-in/a-private-key/", "sign-in/a-private-key/).", "shared/a-private-key/"):
        assert stack.api.post(f"/{path}").status_code in (403, 404, 405)
    log = (stack.folder / "logs/web.log").read_text()
    assert ("a-private-key" in log, "/sign-in/<" in log) == (False, True)
