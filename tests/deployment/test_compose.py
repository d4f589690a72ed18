"""docker-compose.yml as Compose reads it, and the images' scripts on this host. tests/acceptance builds the images."""

import json
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import pytest

from console.services.folder import DataFolder, embedded_database_url
from tests.deployment.test_packages import PACKAGES
from tests.support.commands import ROOT, run_command

PATH = os.pathsep.join((str(ROOT / "deploy"), str(Path(sys.executable).parent), os.environ["PATH"]))
# Each stage of the Dockerfile, by name.
STAGES = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", (ROOT / "Dockerfile").read_text(), re.M | re.S))


def configured(folder, *options):
    """From a copy, since the checkout may hold someone's .env."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    env = {"PATH": PATH, "HOME": str(folder)}
    read = run_command("docker-compose", *options, "config", "--format=json", env=env, cwd=folder)
    assert (read.returncode, read.stderr) == (0, "")
    return json.loads(read.stdout)["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return configured(tmp_path_factory.mktemp("compose"), "--profile=gpu")


def test_only_the_web_port_is_published_and_only_on_loopback(services):
    ports = [(name, port) for name, service in services.items() for port in service.get("ports", [])]
    assert [(name, port["host_ip"], port["published"]) for name, port in ports] == [("web", "127.0.0.1", "8000")]


def test_no_service_is_root_and_each_that_stays_has_a_health_check_and_a_volume_of_its_own(services):
    for name, service in services.items():
        user = service.get("user") or re.search(r"^USER (\S+)", STAGES[service["build"]["target"]], re.M)[1]
        assert (user in ("root", "0"), service["cap_drop"]) == (False, ["ALL"])
        assert name in {volume["source"] for volume in service["volumes"]}
        assert name == "secrets" or service["healthcheck"]["test"]


def test_the_gpu_worker_is_optional_and_settings_come_from_an_env_file(services, tmp_path):
    (tmp_path / ".env").write_text("WEB_PORT=9000\nCPU_PRICE=0.25\nHELDOUT_S3_BUCKET=runs\n")
    usual = configured(tmp_path)
    assert services.keys() - usual.keys() == {"gpu-worker"}
    assert usual["web"]["environment"]["HELDOUT_PUBLIC_URL"] == "http://127.0.0.1:9000"
    assert usual["worker"]["command"][-1] == "0.25"
    assert [usual[name]["environment"]["HELDOUT_S3_BUCKET"] for name in ("web", "worker")] == ["runs", "runs"]


def test_the_build_context_has_all_that_the_wheel_is_made_of():
    kept = re.findall(r"^!(\S+)", (ROOT / ".dockerignore").read_text(), re.M)
    lists = {"pyproject.toml", "constraints.txt", "constraints-vllm.txt"}
    assert set(kept) == {*PACKAGES, "client", "templates", "deploy", "README.md", *lists}


def test_secrets_are_generated_once_and_reach_a_command(tmp_path):
    env = {"PATH": PATH, "SECRETS_FOLDER": str(tmp_path)}
    assert run_command("with-secrets", "true", env=env).returncode != 0

    def made():
        assert run_command("make-secrets", env=env).returncode == 0
        return {file.name: file.read_text().strip() for file in tmp_path.iterdir()}

    secrets = made()
    assert made() == secrets
    assert [len(secret) for secret in set(secrets.values())] == [64] * 3
    assert stat.S_IMODE((tmp_path / "secret_key").stat().st_mode) == 0o600
    show = ("with-secrets", "printenv", "DATABASE_URL", "REDIS_URL", "HELDOUT_SECRET_KEY")
    assert run_command(*show, env=env).stdout.split() == [
        f"postgres://heldout:{secrets['postgres_password']}@postgres/heldout",
        f"redis://:{secrets['redis_password']}@redis/0",
        secrets["secret_key"],
    ]
    assert run_command(*show, env=env | {"HELDOUT_SECRET_KEY": "own"}).stdout.split()[-1] == "own"


def test_the_health_checks_pass_on_a_running_console(services, stack, tmp_path):
    env = stack.env | {"PATH": PATH, "DATABASE_URL": embedded_database_url(DataFolder(stack.folder))}
    web = [word.replace("http://127.0.0.1:8000", stack.url) for word in services["web"]["healthcheck"]["test"][1:]]
    worker = services["worker"]["healthcheck"]["test"][-1]
    for command in (web, [worker]):
        checked = run_command(*command, env=env)
        assert checked.returncode == 0, checked.stderr
    assert "no heartbeat" in run_command(worker, env=env | {"HELDOUT_DATA_DIR": str(tmp_path)}).stderr
