"""Outputs as an external run sends them: whole versions, secrets and a full disk."""

import gzip
import io
import json
import os
import random
import zipfile
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import numpy
import pytest
import safetensors.numpy
from django.core.files.uploadedfile import SimpleUploadedFile

from recipes.actions.launch import resume
from runs.actions.output_contents import Contents
from runs.actions.outputs import Origin, settle_outputs, store_output
from runs.models import EarlierOutput, Output, Run
from runs.protocol.vocabulary import Status
from runs.runtimes.masking import Masker
from teams.actions.secrets import set_secret
from tests.support.jobs import small_file_system
from tests.support.runs import finish, make_worker, queued_run, start

SECRET = 'sk-"live"/0123456789'
OLD, NEW, TORN = b"1" * 100, b"2" * 100, b"2" * 40
OPEN, GONE = "open", None
MIB = 2**20


class Job:
    def __init__(self, client):
        self.client = client
        self.id = client.post("/api/v1/runs/", {"external": True, "outputs": ["**"]}).json()["id"]
        self.url = f"/api/v1/runs/{self.id}/"

    def put(self, path, content, **facts):
        address = f"{self.url}output-file/?{urlencode({'path': path, **facts})}"
        return self.client.generic("PUT", address, content, "application/octet-stream")

    def save(self, minute, files):
        for second, (path, content) in enumerate(files.items()):
            if content is GONE:
                assert self.client.delete(f"{self.url}output-file/?path={path}").status_code == 204
                continue
            content, writing = (content[0], True) if isinstance(content, tuple) else (content, False)
            written_at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=minute, seconds=second)
            assert self.put(path, content, written_at=written_at.isoformat(), writing=writing).status_code == 200

    def end(self, status="succeeded", exit_code=0):
        assert self.client.post(self.url + "finish/", {"status": status, "exit_code": exit_code}).status_code == 200

    def outputs(self):
        rows = self.client.get(self.url + "outputs/").json()["results"]
        return {row["path"]: self.client.get(row["url"]).getvalue() for row in rows}


@pytest.fixture
def job(api, member):
    return Job(api(member))


def archive(compression=zipfile.ZIP_STORED, **files):
    with zipfile.ZipFile(written := io.BytesIO(), "w") as zipped:
        for name, content in files.items():
            zipped.writestr(zipfile.ZipInfo(name), content, compression)
    return written.getvalue()


PAIR = {"c/a": OLD, "c/b": OLD}
# The saves, the exit code, the outputs that then stand, and those that are moved aside.
SAVES = {
    "shrunk": ([{"m": OLD}, {"m": TORN}], 143, {"m": OLD}, ["m"]),
    "open": ([{"m": OLD}, {"m": (TORN, OPEN)}, {"m": (NEW, OPEN)}], 137, {"m": OLD}, ["m"]),
    "exit in the handler": ([{"m": OLD}, {"m": (TORN, OPEN)}], 0, {"m": OLD}, ["m"]),
    "saved in the handler": ([{"m": OLD}, {"m": (NEW, OPEN)}], 0, {"m": NEW}, []),
    "smaller on purpose": ([{"m": OLD}, {"m": TORN}], 0, {"m": TORN}, []),
    "crash after a save": ([PAIR, {"c/a": NEW, "c/b": NEW}], 1, {"c/a": NEW, "c/b": NEW}, []),
    "crash after a slow save": ([PAIR, {"c/a": NEW}, {}, {"c/b": NEW}], 1, {"c/a": NEW, "c/b": NEW}, []),
    "slow save torn": ([PAIR, {"c/a": NEW}, {}, {"c/b": TORN}], 1, PAIR, ["c/a", "c/b"]),
    "deleted": ([PAIR, {"c/a": GONE, "c/b": GONE}], 1, PAIR, []),
    "deleted and half written": ([PAIR, {"c/a": GONE, "c/b": GONE}, {"c/a": NEW}], 1, PAIR, ["c/a"]),
    "second file torn": ([PAIR, {"c/a": NEW, "c/b": TORN}], 143, PAIR, ["c/a", "c/b"]),
    "between two files": ([PAIR, {"c/a": NEW}], 143, PAIR, ["c/a"]),
    "first file torn": ([{"c/a": TORN, "c/b": TORN}, PAIR, {"c/a": TORN}], 143, PAIR, ["c/a"]),
    "beside a constant": ([{"c/config": OLD, "c/a": OLD}, {"c/a": NEW}], 1, {"c/config": OLD, "c/a": NEW}, []),
    "next folder lacks a file": (
        [{"s-1/a": OLD, "s-1/x/b": OLD}, {"s-1/a": GONE, "s-1/x/b": GONE, "s-2/a": NEW}],
        1,
        {"s-1/a": OLD, "s-1/x/b": OLD},
        ["s-2/a"],
    ),
    "next folder torn": ([{"s-9/a": OLD}, {"s-10/a": (NEW, OPEN)}], 137, {"s-9/a": OLD}, ["s-10/a"]),
    "next folder whole": ([{"s-1/a": OLD}, {"s-2/a": NEW, "s-1/a": GONE}], 1, {"s-2/a": NEW}, []),
    "next file torn": ([{"m1.pt": OLD}, {"m1.pt": GONE, "m2.pt": TORN}], 1, {"m1.pt": OLD}, ["m2.pt"]),
    "ranks": ([{"rank0/a": OLD, "rank1/b": OLD}], 1, {"rank0/a": OLD, "rank1/b": OLD}, []),
    "a scratch file came and went": (
        [{"m": OLD}, {"m": GONE}, {"t": b"t"}, {"t": GONE}],
        1,
        {"m": OLD, "t": b"t"},
        [],
    ),
    "logs": (
        [{"x.log": OLD, "notes": (OLD, OPEN)}, {"x.log": (TORN, OPEN), "notes": (OLD + NEW, OPEN)}],
        137,
        {"x.log": TORN, "notes": OLD + NEW},
        [],
    ),
    "a zip closed by an exception": (
        [{"m": archive(a=OLD, b=OLD)}, {"m": archive(a=NEW)}],
        0,
        {"m": archive(a=OLD, b=OLD)},
        ["m"],
    ),
}


@pytest.mark.parametrize(("saves", "exit_code", "whole", "unfinished"), SAVES.values(), ids=SAVES)
def test_a_run_that_did_not_succeed_keeps_its_last_whole_save(job, saves, exit_code, whole, unfinished):
    for minute, files in enumerate(saves):
        job.save(minute, files)
    newest = job.outputs()
    job.end("stopped", exit_code)
    assert job.outputs() == whole | {f"_unfinished/{path}": newest[path] for path in unfinished}
    assert job.client.get(job.url + "outputs/").json()["unfinished"] == len(unfinished)


def test_earlier_versions_are_few_and_go_when_the_run_succeeds(
    job, temporary_storage, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True):
        for step in range(1, 9):
            job.save(step, {f"s-{step}/a": NEW, f"s-{step - 1}/a": GONE, "last": b"%d" % step})
        assert EarlierOutput.objects.count() <= 3
        job.save(9, {"last": b""})
        job.end()
    assert job.outputs() == {"s-8/a": NEW, "last": b""}
    assert len(list(temporary_storage.glob("runs/*/outputs/*"))) == 2


def test_a_resumed_run_whose_first_save_is_torn_hands_on_what_it_was_handed(member):
    make_worker()
    first = start(queued_run(member))
    for path, content in PAIR.items():
        store_output(first.id, path, io.BytesIO(content))
    finish(first, Status.STOPPED, "user")
    first.refresh_from_db()
    second = start(resume(member, first, {}))
    for path, content in {"c/a": NEW, "c/b": TORN}.items():
        store_output(second.id, path, io.BytesIO(content))
    settle_outputs(second.id, Status.FAILED, 1)
    finish(second, Status.FAILED, "It crashed.")
    second.refresh_from_db()
    assert resume(member, second, {}).specification.resume == second.specification.resume


def test_releasing_a_lost_run_brings_its_checkpoint_back(job, api, owner):
    job.save(0, PAIR)
    job.save(1, {"c/a": GONE, "c/b": TORN})
    Run.objects.update(status="lost")
    assert api(owner).post(job.url + "release/").status_code == 200
    assert job.outputs() == PAIR | {"_unfinished/c/b": TORN}


def test_a_checkpoint_cut_anywhere_is_known_by_its_format():
    chance, weights = random.Random(0), {"a": numpy.ones(500), "b": numpy.ones(500)}
    numpy.savez(saved := io.BytesIO(), **weights)
    state = json.dumps({"log": [{"step": step} for step in range(50)]}, indent=2).encode()
    files = {"m.npz": saved.getvalue(), "m.safetensors": safetensors.numpy.save(weights), "s.json": state}
    for path, content in files.items():
        for size in (len(content), *chance.sample(range(9, len(content) - 22), 200)):
            contents = Contents(io.BytesIO(content[:size]), Masker([]))
            while contents.read(1000):
                pass
            assert (contents.is_complete(path) is False) == (size < len(content)), (path, size)


def test_an_output_that_holds_a_secret_is_kept_intact_from_viewers_and_bundles(job, api, web, member, viewer):
    set_secret(member, "KEY", SECRET)
    token = job.client._credentials["HTTP_AUTHORIZATION"].split()[-1]
    private = {
        "config.json": json.dumps({"key": SECRET}).encode(),
        "weights.bin": b"\xff" * (MIB - 5) + SECRET.encode() + b"\0",
        "env.txt": f"HELDOUT_TOKEN={token}".encode(),
        "state.gz": gzip.compress(OLD + SECRET.encode()),
        "results.zip": archive(zipfile.ZIP_DEFLATED, a=OLD, b=OLD + SECRET.encode()),
        "from-before.txt": SECRET.encode(),
        "windows.txt": f"key={SECRET}".encode("utf-16"),
        "java.bin": b"\xff" * (MIB - 2 * len(SECRET) + 3) + SECRET.encode("utf-16-be"),
        "strings.gz": gzip.compress(SECRET.encode("utf-32-le")),
    }
    plain = {"plain.txt": b"plain", "torn.gz": gzip.compress(OLD)[:-9], "whole.gz": gzip.compress(OLD)}
    job.save(0, private | plain)
    assert job.put(f"{token}.txt", b"x").status_code == 400
    job.end()
    assert job.outputs() == private | plain
    for path in private:
        for client, root in ((api(viewer), job.url), (web(viewer), f"/runs/{job.id}/")):
            Output.objects.filter(path="from-before.txt").update(holds_secret=None)
            assert client.get(f"{root}outputs/{path}").status_code == 403
    assert api(viewer).get(job.url + "outputs/plain.txt").getvalue() == b"plain"
    Output.objects.filter(path="from-before.txt").update(holds_secret=None)
    bundle = job.client.get(job.url + "evidence/").getvalue()
    carried = [name.rpartition("/")[2] for name in zipfile.ZipFile(io.BytesIO(bundle)).namelist() if "outputs/" in name]
    assert sorted(carried) == list(plain)
    assert job.client.generic("POST", "/api/v1/imports/", bundle, "application/zip").status_code == 201


def test_an_import_without_outputs_names_them(job, web, member):
    job.save(0, {"model.pt": OLD})
    job.end()
    bundle = job.client.get(job.url + "evidence/?outputs=false").getvalue()
    imported = job.client.generic("POST", "/api/v1/imports/", bundle, "application/zip").json()["id"]
    page = web(member).get(f"/runs/{imported}/outputs/").text
    assert ("model.pt" in page, "came without these outputs" in page, "declares none" in page) == (True, True, False)
    [left_out] = job.client.get(f"/api/v1/runs/{imported}/outputs/").json()["left_out"]
    assert (left_out["path"], left_out["size"]) == ("model.pt", 100)


def test_the_model_tab_downloads_a_checkpoint(job, web, member, viewer):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": OLD}
    set_secret(member, "KEY", SECRET)
    job.save(0, {f"{folder}/{name}": content for folder in ("a", "b b") for name, content in files.items()})
    job.save(1, {"a/args.bin": SECRET.encode()})
    job.end()
    client, address = web(viewer), f"/runs/{job.id}/model/download/?path="
    assert f'href="{address}b%20b"' in client.get(f"/runs/{job.id}/model/").text
    zipped = zipfile.ZipFile(io.BytesIO(client.get(address + "b%20b").getvalue()))
    assert {name.partition("/")[2]: zipped.read(name) for name in zipped.namelist()} == files
    assert [client.get(address + path).status_code for path in ("a", "c")] == [403, 409]


@pytest.fixture
def small_disk(tmp_path, settings):
    settings.MEDIA_ROOT = tmp_path / "storage"
    with small_file_system(tmp_path, 10):
        yield tmp_path


def test_a_file_that_does_not_fit_is_refused_in_words_and_leaves_nothing(job, small_disk, web, member, settings):
    large = bytes(9 * MIB + 1)
    upload = job.client.generic("POST", "/api/v1/uploads/?name=a", large, "application/octet-stream")
    for response in (upload, job.put("model.pt", large)):
        assert (response.status_code, "has no room" in response.json()["detail"]) == (507, True)
    client = web(member)
    client.raise_request_exception = False
    form = {"inputs-0-file": SimpleUploadedFile("data", large), "command": "true"}
    assert "has no room" in client.post("/new/", form).text
    assert not [path for path in small_disk.rglob("*") if path.is_file()]
    settings.FILE_UPLOAD_TEMP_DIR = small_disk
    page = client.post("/new/", {"archive": SimpleUploadedFile("code.zip", large * 2)})
    assert (page.status_code, "has no room" in page.text) == (507, True)
    page.wsgi_request.upload_handlers[-1].upload_interrupted()


def test_an_ended_jobs_output_needs_no_room_for_a_copy(job, small_disk):
    (model := small_disk / "model.pt").write_bytes(content := os.urandom(7 * MIB))
    with model.open("rb") as file:
        store_output(job.id, "model.pt", file, Origin(len(content), location=model))
    model.unlink()
    assert job.outputs() == {"model.pt": content}
