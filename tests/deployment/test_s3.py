"""The S3 storage against a real server, in this process."""

import hashlib
import io
import json
import os
import random
import runpy
import signal
import threading
import tracemalloc
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.files.storage import default_storage
from urllib3 import HTTPConnectionPool

from recipes.actions.deletion import delete
from runs.actions.deletion import finish_deletions
from runs.actions.outputs import store_output
from runs.actions.storage import StorageUnavailable, append_log, store
from runs.models import PendingDeletion
from runs.queries.logs import read_log
from tests.support import runs
from tests.support.commands import ROOT

MIB = 2**20
NO_KEYS = {"HELDOUT_S3_ACCESS_KEY": "", "HELDOUT_S3_SECRET_KEY": ""}


@pytest.fixture
def use_bucket(s3, settings, monkeypatch):
    def use(**changes):
        for name, value in (s3.env | changes).items():
            monkeypatch.setenv(name, value)
        settings.STORAGES = runpy.run_path(ROOT / "console/settings.py")["STORAGES"]

    return use


class Trickle:
    """Gives less than it is asked for, as a request's body does, and then raises `error` if there is one."""

    def __init__(self, size, error=None):
        self.left, self.error, self.hash = size, error, hashlib.sha256()

    def read(self, size):
        if self.error and not self.left:
            raise self.error
        block = random.Random(self.left).randbytes(1000) * 300
        block = block[: min(size, self.left)]
        self.left -= len(block)
        self.hash.update(block)
        return block


def test_a_stored_file_reads_and_seeks_as_a_local_one(use_bucket, s3):
    use_bucket(HELDOUT_S3_BUCKET="heldout/one/console")
    chance = random.Random(0)
    for size in (0, 1, MIB + 7):
        local = io.BytesIO(chance.randbytes(size))
        key = store("files", "a", local).key
        assert (s3.bucket / "one/console" / key).read_bytes() == local.getvalue()
        assert default_storage.size(key) == size
        local.seek(0)
        with default_storage.open(key) as remote:
            for _ in range(12):
                count, place = chance.randrange(400_000), chance.randrange(size + 10)
                assert (remote.read(count), remote.readline()) == (local.read(count), local.readline())
                assert (remote.tell(), remote.seek(0, io.SEEK_END)) == (local.tell(), size)
                assert remote.seek(place) == local.seek(place)
            assert remote.read() == local.read()


def test_a_large_file_goes_both_ways_in_flat_memory(use_bucket):
    use_bucket()
    assert not default_storage.exists("connected")
    source = Trickle(200 * MIB + 1)
    tracemalloc.start()
    try:
        stored = store("files", "a", source)
        sending = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        with default_storage.open(stored.key) as remote:
            digest = hashlib.file_digest(remote, "sha256").hexdigest()
        receiving = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert (stored.size, stored.sha256, digest) == (200 * MIB + 1, source.hash.hexdigest(), stored.sha256)
    assert sending < 110 * MIB
    assert receiving < 5 * MIB


def test_the_server_may_take_long_to_join_the_parts(use_bucket, s3, monkeypatch):
    use_bucket()
    waits, urlopen = [], HTTPConnectionPool.urlopen

    def noting(pool, **request):
        if request["method"] == "POST":
            waits.append(request.get("timeout", pool.timeout).read_timeout)
        return urlopen(pool, **request)

    monkeypatch.setattr(HTTPConnectionPool, "urlopen", noting)
    store("files", "a", Trickle(9 * MIB))
    assert waits == [60, 3600]


@pytest.mark.parametrize("size", [MIB, 40 * MIB])
def test_a_source_that_fails_leaves_nothing_and_its_own_error(use_bucket, s3, size):
    use_bucket()
    with pytest.raises(ZeroDivisionError):
        store("files", "a", Trickle(size, ZeroDivisionError()))
    assert not [path for path in s3.bucket.rglob("*") if path.is_file()]


def test_a_download_goes_on_after_its_connection_breaks(use_bucket, s3):
    use_bucket()
    content = random.Random(0).randbytes(30 * MIB)
    (s3.bucket / "large").write_bytes(content)
    with default_storage.open("large") as remote:
        start = remote.read(MIB)
        s3.kill()
        s3.start()
        assert hashlib.sha256(start + remote.read()).digest() == hashlib.sha256(content).digest()


def test_a_missing_file_and_an_absent_server_are_told_apart(use_bucket, s3, api, member):
    use_bucket()
    run = runs.external_run(member)
    kept, gone = (store_output(run.id, name, io.BytesIO(b"weights")) for name in ("kept", "gone"))
    default_storage.delete(gone.key)
    with pytest.raises(FileNotFoundError):
        default_storage.size(gone.key)
    urls = {row["path"]: row["url"] for row in api(member).get(f"/api/v1/runs/{run.id}/outputs/").json()["results"]}
    response = api(member).get(urls["kept"])
    assert (response["Content-Length"], response.getvalue()) == ("7", b"weights")
    assert api(member).get(urls["gone"]).status_code == 409
    s3.kill()
    assert api(member).get(urls["kept"]).status_code == 503
    with pytest.raises(StorageUnavailable):
        default_storage.size(kept.key)


def test_a_frozen_server_is_given_up_and_its_late_write_changes_no_log(use_bucket, s3, member):
    use_bucket()
    run = runs.external_run(member)
    s3.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StorageUnavailable):
        append_log(run.id, b"one", 0)
    s3.process.send_signal(signal.SIGCONT)
    append_log(run.id, b"one two", 0)
    run.refresh_from_db()
    assert b"".join(read_log(run, 2)) == b"e two"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (NO_KEYS, "ACCESS_KEY"),
        ({"HELDOUT_S3_SECRET_KEY": ""}, "SECRET_KEY"),
        (NO_KEYS | {"HELDOUT_S3_CREDENTIALS": "yes"}, "CREDENTIALS=aws"),
        ({"HELDOUT_S3_BUCKET": ""}, "BUCKET"),
        ({"HELDOUT_S3_BUCKET": "s3://heldout"}, "BUCKET"),
        ({"HELDOUT_S3_ENDPOINT": "127.0.0.1:9000"}, "ENDPOINT"),
    ],
)
def test_a_bad_setting_is_named(use_bucket, changes, named):
    with pytest.raises(ImproperlyConfigured, match=f"HELDOUT_S3_{named}"):
        use_bucket(**changes)


@pytest.fixture
def metadata(s3):
    """A stand-in for the instance metadata service, on loopback, which hands out the server's keys."""
    role = {
        "AccessKeyId": s3.env["HELDOUT_S3_ACCESS_KEY"],
        "SecretAccessKey": s3.env["HELDOUT_S3_SECRET_KEY"],
        "Token": "token",
        "Expiration": (datetime.now(UTC) + timedelta(days=1)).isoformat(),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(role).encode() if self.path.endswith("/role") else b"role")

        do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.env = {
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}/",
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_only_our_settings_count_and_no_metadata_address_is_asked(use_bucket, metadata, tmp_path):
    (tmp_path / "config").write_text("[broken")
    others = {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other", "AWS_PROFILE": "absent"}
    others |= {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_DEFAULTS_MODE": "auto"}
    use_bucket(**metadata.env, **others)
    assert default_storage.size(store("files", "a", io.BytesIO(b"abc")).key) == 3
    assert metadata.asked == []


def test_an_operator_may_ask_for_the_instances_role(use_bucket, metadata, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "BOTO_"))]:
        monkeypatch.delenv(name)
    use_bucket(**metadata.env, **NO_KEYS, HELDOUT_S3_CREDENTIALS="aws", HOME=str(tmp_path))
    assert default_storage.size(store("files", "a", io.BytesIO(b"abc")).key) == 3
    assert metadata.asked[-1].endswith("/role")


def test_a_deleted_run_leaves_nothing_in_the_bucket(use_bucket, s3, member):
    use_bucket(HELDOUT_S3_BUCKET="heldout/deleting")
    gone, kept = runs.external_run(member), runs.external_run(member)
    for run in (gone, kept):
        append_log(run.id, b"A line.\n")
        store_output(run.id, "model/weights", io.BytesIO(b"weights"))
    delete(member, runs.finish(gone))
    finish_deletions()
    left = [path for path in (s3.bucket / "deleting").rglob("*") if path.is_file()]
    assert [path.parts[-3] for path in left] == [str(kept.id)] * 2 and not PendingDeletion.objects.exists()
