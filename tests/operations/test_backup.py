import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest
from django.core.files.storage import FileSystemStorage, default_storage
from django.db import connection

from console.backups import copying
from console.backups.layout import Backup
from console.services import database
from runs.actions.chart_views import save_view
from runs.actions.indexing import index_transcripts
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.storage import store_upload
from runs.queries.search import BLOCK
from teams.actions.credentials import create_token
from tests.evidence.builders import exported, files_of, managed_run, reported_run
from tests.media.files import data_uri, png
from tests.support.live_api import LiveApi
from tests.support.runs import completion, external_run, queued_run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)
AWKWARD = 'tab\t, line\n, return\r, \\N, \\.\n, "é" and 😀'


@pytest.fixture
def taken(heldout, owner, tmp_path):
    reported_run(owner, [completion("baseline", "a")], outputs={"weights.bin": b"weights"}, log=b"A line.\n")
    queued_run(owner)
    assert heldout("backup", tmp_path / "backup")[0] == 0
    return tmp_path / "backup"


@pytest.fixture
def empty_database():
    name = f"heldout_restored_{uuid.uuid4().hex}"
    connection.cursor().execute(f"CREATE DATABASE {name}")
    yield urlsplit(os.environ["DATABASE_URL"])._replace(path=name).geturl()
    connection.cursor().execute(f"DROP DATABASE {name} WITH (FORCE)")


def stored_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows_of(backup, table):
    return gzip.decompress(Backup(backup).table(table).read_bytes()).decode().splitlines()


def resealed(folder, **changes):
    backup = Backup(folder)
    backup.seal(backup.checked().model_copy(update=changes), backup.secret_key())


def test_a_restored_console_gives_back_runs_whose_evidence_verifies(heldout, api, owner, new_stack, verify, tmp_path):
    events = [
        completion("baseline", "a", reward=0.1 + 0.2, input=AWKWARD, output={"numbers": [1, 1.0, 1e-7]}),
        completion("baseline", "b", input=data_uri(png())),
        {"kind": "metric", "step": 1, "values": {"loss": float("nan"), "tiny": 5e-324}},
    ]
    runs = [managed_run(owner, tasks=20), reported_run(owner, events, outputs={"é": b"\0\xff", "empty": b""})]
    bundles = [files_of(exported(api(owner), run)) for run in runs]
    (tmp_path / "key.pem").write_bytes(api().get("/api/v1/public-key/").content)
    upload, token = store_upload(owner, "data.csv", io.BytesIO(b"rows")), create_token(owner, "kept")[1]
    queued, large = queued_run(owner), external_run(owner)
    ingest(
        large.id, [completion("training", n, step=1, output=f"Reply {n}.", reward_parts={"a": 1}) for n in range(BLOCK)]
    )
    index_transcripts()
    save_view(owner, "Kept", f"run={large.id}")
    paths = [f"runs/{large.id}/attempts/?q=reply 1234.", f"runs/{large.id}/reward-parts/"]
    answers = {path: api(owner).get(f"/api/v1/{path}").json()["results"] for path in paths}
    assert all(answers.values())
    assert heldout("backup", tmp_path / "backup")[0] == 0
    assert stat.S_IMODE((tmp_path / "backup").stat().st_mode) == 0o700

    stack = new_stack("--no-worker", fresh=True)
    restored = stack.heldout("restore", tmp_path / "backup")
    assert restored.returncode == 0, restored.stderr
    client = LiveApi(stack.start().url, token)
    for run, before in zip(runs, bundles, strict=True):
        bundle = client.get(f"runs/{run.id}/evidence/").content
        assert files_of(bundle) == before
        assert verify(bundle, "--public-key", tmp_path / "key.pem").status == 0
    assert client.comparison(runs[0].id)["trust"] == "verified"
    assert client.get("public-key/").content == (tmp_path / "key.pem").read_bytes()
    assert (stack.folder / "storage" / upload.key).read_bytes() == b"rows"
    assert {path: client.read(path)["results"] for path in paths} == answers
    assert [view["query"] for view in client.read("chart-views/")["results"]] == [f"run={large.id}"]
    # The original may have run it since.
    assert client.get(f"runs/{queued.id}/").json()["status"] == "lost"
    # New rows get new ids.
    assert client.post(f"runs/{client.launch(external=True)['id']}/events/", json=events[:1]).json()["accepted"] == 1

    assert stack.stop() == 0
    assert stack.heldout("backup", tmp_path / "stopped").returncode == 0
    assert stored_in(tmp_path / "stopped/files") == stored_in(tmp_path / "backup/files")
    assert stack.processes() == []


def test_a_backup_shows_one_moment_of_a_job_that_replaces_its_output(heldout, owner, tmp_path, monkeypatch):
    run = external_run(owner)
    store_output(run.id, "notes.txt", io.BytesIO(b"notes"))
    store_output(run.id, "state.bin", io.BytesIO(b"first"))
    open_stored, opened = FileSystemStorage.open, []

    def job():
        if len(opened) == 1:
            # The version of a file that has only grown is deleted at once.
            store_output(run.id, "state.bin", io.BytesIO(b"first, second"))
        ingest(run.id, [completion("training", f"task-{len(opened)}")])
        connection.close()

    def open_while_the_job_works(storage, key):
        if key.startswith("runs/"):
            opened.append(key)
            with ThreadPoolExecutor() as elsewhere:
                elsewhere.submit(job).result()
        return open_stored(storage, key)

    monkeypatch.setattr(FileSystemStorage, "open", open_while_the_job_works)
    backup = tmp_path / "backup"
    assert heldout("backup", backup)[0] == 0
    files = {
        output.key: content
        for output, content in zip(run.outputs.order_by("path"), (b"notes", b"first, second"), strict=True)
    }
    assert stored_in(backup / "files") == files
    assert all(key in "".join(rows_of(backup, "runs_output")) for key in files)
    # Nothing was copied twice, and the attempt that came after the last snapshot is not there.
    assert (len(opened), run.attempts.count(), len(rows_of(backup, "runs_attempt"))) == (3, 3, 2)


def test_a_file_that_the_storage_had_lost_is_named(heldout, marked_storage, owner, tmp_path):
    run = reported_run(owner, [], outputs={"lost": b"lost", "kept": b"kept"})
    default_storage.delete(lost := run.outputs.get(path="lost").key)
    status, printed = heldout("backup", tmp_path / "backup")
    assert (status, "had lost 1 of its files" in printed) == (3, True)
    assert json.loads((tmp_path / "backup/backup.json").read_text())["missing"] == [lost]
    assert list(stored_in(tmp_path / "backup/files").values()) == [b"kept"]


def test_no_backup_is_made_with_another_key_or_another_storage(heldout, marked_storage, owner, settings, tmp_path):
    reported_run(owner, [], log=b"A line.\n")
    settings.SECRET_KEY = "another key"
    status, printed = heldout("backup", tmp_path / "backup")
    assert (status, "has another secret key" in printed) == (1, True)
    shutil.rmtree(marked_storage)
    marked_storage.mkdir()
    status, printed = heldout("backup", tmp_path / "backup")
    assert (status, "mount the console's storage" in printed, list(tmp_path.iterdir())) == (1, True, [])


def test_a_backup_overwrites_nothing_and_one_that_fails_leaves_nothing(heldout, taken, tmp_path, monkeypatch):
    before = stored_in(tmp_path)
    assert "never overwrites" in heldout("backup", taken)[1]

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", full)
    status, printed = heldout("backup", tmp_path / "second")
    assert (status, "No space left" in printed) == (1, True)
    assert (list(tmp_path.iterdir()), stored_in(tmp_path)) == ([taken], before)


def test_a_large_file_is_backed_up_in_flat_memory(heldout, taken, owner, tmp_path):
    store_output(external_run(owner).id, "large", io.BytesIO(bytes(64 * 2**20)))
    tracemalloc.start()
    try:
        assert heldout("backup", tmp_path / "large")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 24 * 2**20
    finally:
        tracemalloc.stop()


def test_a_damaged_backup_is_refused_before_anything_is_made(heldout, taken, tmp_path):
    file = next(name for name in stored_in(taken) if "/outputs/" in name)
    sums = (taken / "SHA256SUMS").read_bytes()
    outside = f"{hashlib.sha256(b'').hexdigest()}  files/../../outside\n".encode()
    for name, content, said in [
        (file, b"other", f"{file} has changed"),
        ("tables/runs_run.tsv.gz", None, "runs_run.tsv.gz is missing"),
        ("SHA256SUMS", sums.splitlines(keepends=True)[0], "is incomplete"),
        ("SHA256SUMS", sums.splitlines()[0] + b" \r\n\r\n", "is incomplete"),
        ("SHA256SUMS", b"", "is incomplete"),
        ("SHA256SUMS", b"\0\xff", "cannot be read"),
        ("SHA256SUMS", outside + sums, "leads out of its folder"),
        ("SHA256SUMS", None, "not a whole backup"),
    ]:
        original = (taken / name).read_bytes()
        (taken / name).unlink() if content is None else (taken / name).write_bytes(content)
        status, printed = heldout("restore", taken, "--data-dir", tmp_path / "new")
        assert (status, said in printed, (tmp_path / "new").exists()) == (1, True, False), printed
        (taken / name).write_bytes(original)


def test_a_restore_leaves_an_existing_console_alone(heldout, taken, tmp_path, monkeypatch):
    assert "The database already holds a console" in heldout("restore", taken)[1]
    (tmp_path / "secret_key").write_text("another")
    assert "holds another console" in heldout("restore", taken, "--data-dir", tmp_path)[1]
    assert (tmp_path / "secret_key").read_text() == "another"
    monkeypatch.setenv("HELDOUT_SECRET_KEY", "another")
    assert "not the backup's key" in heldout("restore", taken)[1]


@pytest.mark.slow
def test_a_restore_keeps_files_that_are_there_and_takes_only_an_earlier_schema(taken, empty_database, new_stack):
    stack = new_stack(fresh=True, env={"DATABASE_URL": empty_database})
    shutil.copytree(taken / "files", stack.folder / "storage")
    file = next((stack.folder / "storage").glob("runs/*/outputs/*"))
    file.write_bytes(b"someone's")
    assert "The storage holds another" in stack.heldout("restore", taken).stderr
    assert (file.read_bytes(), (stack.folder / "secret_key").exists()) == (b"someone's", False)
    file.unlink()

    contents = Backup(taken).checked()
    resealed(taken, migrations=[*contents.migrations, ("runs", "9999_later")])
    assert "later version of Heldout (runs.9999_later)" in stack.heldout("restore", taken).stderr

    tables = {name: columns for name, columns in contents.tables.items() if name != "django_session"}
    resealed(taken, migrations=[each for each in contents.migrations if each[0] != "sessions"], tables=tables)
    restored = stack.heldout("restore", taken, "--start-queued")
    assert restored.returncode == 0, restored.stderr
    assert stored_in(stack.folder / "storage") == stored_in(taken / "files")
    with psycopg.connect(empty_database) as database:
        found = database.execute("SELECT status, to_regclass('django_session') FROM runs_run ORDER BY 1").fetchall()
    assert found == [("queued", None), ("succeeded", None)]


def test_a_migration_waits_for_a_backup(heldout, marked_storage, monkeypatch, tmp_path):
    happened, dump_tables = [], copying.dump_tables
    monkeypatch.setattr(database, "is_migrated", lambda: False)
    monkeypatch.setattr(database, "say", lambda _: happened.append("waited"))
    monkeypatch.setattr(database, "call_command", lambda *_, **__: happened.append("migrated"))

    def while_a_console_starts(backup):
        starting.submit(database.migrate)
        wait_until(lambda: happened, what="the migration to begin")
        tables = dump_tables(backup)
        happened.append("dumped")
        return tables

    monkeypatch.setattr(copying, "dump_tables", while_a_console_starts)
    with ThreadPoolExecutor(1) as starting:
        assert heldout("backup", tmp_path / "backup")[0] == 0
        starting.submit(lambda: connection.close())
    assert happened == ["waited", "dumped", "migrated"]
