"""What a running `heldout up` offers."""

import ipaddress
import json
import re
import stat
import time
from contextlib import closing
from http.client import HTTPConnection

import psutil
import requests

from tests.support.stack import sign_in


def test_listens_on_loopback_and_nowhere_else(stack):
    listening = set()
    for process in stack.processes():
        if process.is_running():
            listening |= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert [f"http://{ip}:{port}" for ip, port in listening] == [stack.url]
    assert all(ipaddress.ip_address(ip).is_loopback for ip, _ in listening)


def test_a_foreign_host_name_is_refused(stack):
    assert stack.api.get("runs/", headers={"Host": "rebound.example"}).status_code == 400


def test_the_connection_file_is_private_and_its_token_works(stack):
    connection = json.loads((stack.folder / "connection.json").read_text())
    assert connection.keys() == {"url", "token"}
    for name in ("connection.json", "secret_key", "addresses.json"):
        assert stat.S_IMODE((stack.folder / name).stat().st_mode) == 0o600
    assert stack.api.get("runs/").status_code == 200
    assert requests.get(f"{stack.url}/api/v1/runs/").status_code == 401


def test_the_printed_link_signs_in_once_and_the_page_has_its_static_files(stack):
    page = sign_in(requests.Session(), stack.sign_in_link)
    assert page.status_code == 200
    assert "/sign-in/" not in page.url
    assets = re.findall(r'(?:href|src)="(/static/[^"]+)"', page.text)
    assert {"css", "js"} <= {asset.rpartition(".")[2] for asset in assets}
    for asset in assets:
        response = requests.get(stack.url + asset)
        assert (response.status_code, response.headers["Server"]) == (200, "gunicorn")
    assert requests.get(stack.sign_in_link).status_code == 404


def test_the_first_owner_has_no_password(stack):
    [(password,)] = stack.sql("SELECT password FROM teams_user WHERE username = 'owner'")
    assert password.startswith("!")


def test_uses_the_redis_on_path_and_runs_a_command(stack):
    assert psutil.Process(stack.pid("redis")).name() in ("redis-server", "valkey-server")
    run = stack.api.wait(stack.api.launch(command=["echo", "from a worker"]))
    assert run["status"] == "succeeded"
    stack.api.wait_for_log(run, "from a worker")


def test_neither_web_server_nor_worker_loads_torch(stack):
    stack.api.rows("recipes/")
    leaders = [psutil.Process(stack.pid("web")), psutil.Process(stack.pid("worker"))]
    for process in (*leaders, *leaders[0].children()):
        assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]


def test_adduser_makes_the_team_and_prints_a_token_for_the_role(stack):
    run = stack.api.launch(external=True)
    viewer = stack.add_user("onlooker", team="visitors", role="viewer")
    assert viewer.rows("runs/") == []
    assert viewer.get(f"runs/{run['id']}/").status_code == 404
    assert viewer.post("runs/", json={"external": True}).status_code == 403


def test_a_connection_stays_open_between_a_clients_polls(stack):
    with closing(HTTPConnection(stack.url.removeprefix("http://"), timeout=120)) as connection:
        for pause in (0, 4):
            time.sleep(pause)
            connection.request("GET", "/api/v1/runs/")
            response = connection.getresponse()
            response.read()
            assert (response.status, response.will_close) == (401, False)
