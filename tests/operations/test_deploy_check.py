import json
import os
import sys

import pytest

from tests.support.commands import HELDOUT, run_command

BEHIND_A_PROXY = """
import json, django
django.setup()
from django.core import checks
from django.test import Client

client = Client(headers={"Host": "127.0.0.1:8000"})
direct = {path: client.get(path) for path in ("/runs/?q=1", "/api/v1/runs/", "/healthz", "/metrics")}
proxied = client.get("/runs/", headers={"Host": "heldout.example", "X-Forwarded-Proto": "https"})
print(json.dumps({
    "issues": {each.id: each.is_silenced() for each in checks.run_checks(include_deployment_checks=True)},
    "direct": {path: answer.get("Location", answer.status_code) for path, answer in direct.items()},
    "proxied": [proxied["Location"].partition("?")[0], proxied["Strict-Transport-Security"]],
}))
"""


@pytest.mark.parametrize(
    ("scope", "silenced", "header"),
    [
        ("", ["security.W005", "security.W021"], "max-age=15552000"),
        ("preload", [], "max-age=31536000; includeSubDomains; preload"),
    ],
)
def test_behind_a_tls_proxy_the_deployment_check_is_clean_and_only_pages_are_redirected(scope, silenced, header):
    env = {**os.environ, "HELDOUT_PUBLIC_URL": "https://heldout.example", "HELDOUT_HSTS": scope}
    ran = run_command(sys.executable, "-c", BEHIND_A_PROXY, env=env)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {
        "issues": dict.fromkeys(silenced, True),
        "direct": {
            "/runs/?q=1": "https://heldout.example/runs/?q=1",
            "/api/v1/runs/": 401,
            "/healthz": 200,
            "/metrics": 404,
        },
        "proxied": ["/sign-in/", header],
    }


@pytest.mark.parametrize(("name", "value"), [("HELDOUT_PUBLIC_URL", "heldout.example"), ("HELDOUT_HSTS", "yes")])
def test_a_mistyped_setting_is_named(name, value):
    refused = run_command(HELDOUT, "worker", env={**os.environ, name: value})
    assert (refused.returncode, refused.stderr.startswith(f"{name} must "), value in refused.stderr) == (1, True, True)
