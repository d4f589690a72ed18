"""The servers that an operator may bring: Postgres, Redis and S3."""

import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest
from django.db import connection

from console.services.servers import Endpoint, find_redis
from tests.support.waiting import wait_until


class S3Server:
    """rclone on loopback, with one bucket, whose objects are the files in `bucket`."""

    def __init__(self, root):
        self.bucket = root / "buckets" / "heldout"
        self.bucket.mkdir(parents=True)
        self.port = Endpoint.free("127.0.0.1", 0).port
        self.env = {
            "HELDOUT_S3_BUCKET": "heldout",
            "HELDOUT_S3_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "HELDOUT_S3_ACCESS_KEY": "tester",
            "HELDOUT_S3_SECRET_KEY": uuid.uuid4().hex,
            # Whatever goes wrong, no test asks the real address.
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        key = "{HELDOUT_S3_ACCESS_KEY},{HELDOUT_S3_SECRET_KEY}".format(**self.env)
        # With a --dir-cache-time of 0, rclone cleans its cache without pause, and requests starve for minutes.
        options = [f"--addr=127.0.0.1:{self.port}", f"--auth-key={key}", "--config=", "--dir-cache-time=100ms"]
        self.process = subprocess.Popen(["rclone", "serve", "s3", *options, self.bucket.parent])
        wait_until(psutil.Process(self.process.pid).net_connections, what="the S3 server")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3")).start()
    yield server
    server.kill()
    shutil.rmtree(server.bucket)


@pytest.fixture
def database_url(transactional_db):
    name = f"heldout_own_{uuid.uuid4().hex}"
    connection.cursor().execute(f"CREATE DATABASE {name}")
    yield urlsplit(os.environ["DATABASE_URL"])._replace(path=name).geturl()
    connection.cursor().execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def redis_url():
    port = Endpoint.free("127.0.0.1", 0).port
    with _redis("--port", str(port)):
        yield f"redis://127.0.0.1:{port}/3"


@contextmanager
def _redis(*options):
    command = [find_redis(), "--bind", "127.0.0.1", "--save", "", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        next(line for line in server.stdout if "ready to accept" in line.lower())
        yield
        server.kill()


@pytest.fixture
def tls_redis(tmp_path):
    """The port of a Redis that speaks only TLS, and its self-signed certificate, which names `localhost`."""
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", Endpoint.free("127.0.0.1", 0).port
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*request, "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"], check=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with _redis("--port", "0", *tls):
        yield port, certificate
