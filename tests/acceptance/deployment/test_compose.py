"""The real Dockerfile and docker-compose.yml, without the GPU worker, on stand-ins for the official base images."""

import io
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest
import requests
from huggingface_hub import constants

from recipes.definition import find_recipe
from tests.acceptance.deployment.composed import Composed
from tests.acceptance.deployment.test_restart import COUNTS_UNTIL_TOLD, assert_no_line_is_lost
from tests.support.installations import visit_pages
from tests.support.jobs import SAVES, event_line, outputs_of
from tests.support.runs import QUICKSTART
from tests.support.stack import SIGN_IN_LINK, sign_in

SERVICES = ("postgres", "redis", "web", "worker")
EVENTS = [event_line("a"), event_line("a").replace("baseline", "evaluation")]
REPORTS = "echo weights >model; " + "; ".join(f"echo '{line}'" for line in EVENTS)


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    """HELDOUT_TEST_ENGINE names a folder in which the engine keeps its images, for a quicker next run."""
    if os.geteuid() != 0:
        pytest.fail("Only root can start a Docker engine.")
    with tempfile.TemporaryDirectory(prefix="heldout-docker-", dir="/tmp") as temporary:
        root = Path(os.environ.get("HELDOUT_TEST_ENGINE") or temporary)
        root.mkdir(exist_ok=True)
        composed = Composed(root, tmp_path_factory.mktemp("compose"))
        composed.build()
        with composed.running():
            composed.up()
            yield composed


def secrets_of(compose):
    return compose.inside("web", "sh", "-c", "cat /secrets/*").split()


def assert_evidence_verifies(compose, run):
    api = compose.api()
    files = {"bundle.zip": api.get(f"runs/{run['id']}/evidence/").content, "key.pem": api.get("public-key/").content}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    compose.container("web").put_archive("/tmp", archive.getvalue())
    compose.inside("web", "heldout", "verify", "/tmp/bundle.zip", "--public-key", "/tmp/key.pem")


def test_all_is_healthy_and_confined_and_only_the_web_port_is_published(compose):
    for container in map(compose.container, SERVICES):
        assert container.attrs["State"]["Health"]["Status"] == "healthy"
        first = psutil.Process(container.attrs["State"]["Pid"])
        for process in (first, *first.children()):
            assert 0 not in process.uids()
            assert re.search(r"^CapBnd:\s+0+$", Path(f"/proc/{process.pid}/status").read_text(), re.M)
    published = [(name, hosts) for name in SERVICES for hosts in compose.container(name).ports.values() if hosts]
    assert published == [("web", [{"HostIp": "127.0.0.1", "HostPort": "8000"}])]


def test_the_secrets_are_generated_needed_and_not_shown(compose):
    secrets = secrets_of(compose)
    assert [len(secret) for secret in set(secrets)] == [64] * 3
    assert "NOAUTH" in compose.inside("redis", "redis-cli", "ping")
    assert "denied" in compose.inside("postgres", "sh", "-c", "cat /secrets/secret_key 2>&1 || true")
    shown = compose("logs") + json.dumps([compose.container(name).attrs for name in SERVICES])
    assert not [secret for secret in secrets if secret in shown]


def test_the_documented_commands_lead_in(compose):
    link = SIGN_IN_LINK.findall(compose("logs", "web"))[-1]
    assert {"/runs/", "/recipes/", "/workers/"} <= visit_pages(link)
    added = compose.inside("web", "with-secrets", "heldout", "adduser", "ada", "--team", "default", "--role", "member")
    assert sign_in(requests.Session(), SIGN_IN_LINK.search(added)[0]).ok
    for service in ("web", "worker"):
        print(found := compose.inside(service, "with-secrets", "heldout", "doctor"))
        assert "bubblewrap cannot make namespaces" in found


def test_a_run_and_its_evidence_outlive_the_containers(compose):
    api, secrets = compose.api(), secrets_of(compose)
    run = api.launch(command=REPORTS, outputs=["model"])
    assert (api.comparison(run)["pairs"], api.run(run)["status"]) == (1, "succeeded")
    assert_evidence_verifies(compose, run)
    cut_short = api.launch(command=f"{SAVES}; echo ready; while :; do sleep 0.2; done", outputs=["checkpoint"])
    api.wait_for_log(cut_short, "ready")

    compose("down")
    assert compose.engine.containers.list(all=True) == []
    compose.up()
    assert secrets_of(compose) == secrets
    assert api.get(outputs_of(api, run)["model"]["url"]).content == b"weights\n"
    assert_evidence_verifies(compose, run)
    assert api.run(cut_short)["status"] == "stopped"
    assert api.get(outputs_of(api, cut_short)["checkpoint"]["url"]).content == b"saved\n"
    assert len(api.rows("workers/")) == 1


def test_a_job_goes_on_while_the_other_services_restart_or_web_is_replaced(compose):
    api = compose.api()
    run = api.launch(command=COUNTS_UNTIL_TOLD, env={"GO": "/tmp/go"})
    api.wait_for_log(run, "line 1")
    compose("restart", "web")
    compose.up()
    compose.up("--no-deps", "--force-recreate", "web")
    compose("restart", "postgres", "redis")
    compose.up()
    assert api.wait(run, "running")
    compose.inside("worker", "touch", "/tmp/go")
    assert api.wait(run)["status"] == "succeeded"
    assert_no_line_is_lost(api.log(run))
    assert api.wait(api.launch(command=["true"]))["status"] == "succeeded"


def test_the_quickstart_qualifies_in_the_worker(compose):
    """The containers reach no hub, so the worker is given this host's copy of the model."""
    model = "models--" + find_recipe(QUICKSTART).model.id.replace("/", "--")
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(Path(constants.HF_HUB_CACHE, model), f".cache/huggingface/hub/{model}")
        archive.seek(0)
        compose.inside("worker", "tar", "--extract", stdin=archive)
    api = compose.api()
    run = api.post(f"recipes/{QUICKSTART}/qualify/", json={}).json()
    api.comparison(run, timeout=1800)
    assert api.read(f"recipes/{QUICKSTART}/")["unavailable_reason"] is None, api.log(run)
    assert_evidence_verifies(compose, run)
