"""A console and two workers that share Postgres, Redis and a bucket, and no folder."""

import hashlib
import io
import shutil

from tests.support.jobs import event_line, outputs_of
from tests.support.waiting import wait_until


def refusal(result):
    assert result.returncode == 1, result.stderr
    [line] = result.stderr.splitlines()
    return line


def test_a_run_made_on_one_host_is_resumed_on_another(database_url, redis_url, s3, new_stack, tmp_path):
    shared = {"DATABASE_URL": database_url, "REDIS_URL": redis_url, "HELDOUT_SECRET_KEY": "k" * 50} | s3.env
    console = new_stack("--no-worker", fresh=True, env=shared).start()
    api, hosts = console.api, [new_stack(fresh=True, env=shared) for _ in range(2)]
    first, second = (console.start_worker(env={"HELDOUT_DATA_DIR": str(host.folder)}) for host in hosts)
    ids = {row["name"]: row["id"] for row in api.rows("workers/")}
    assert api.patch(f"workers/{ids[second.name]}/", json={"draining": True}).ok

    content, go = bytes(range(256)) * 40_000, tmp_path / "go"
    upload = api.post("uploads/", params={"name": "rows"}, data=io.BytesIO(content)).json()["id"]
    script = f"""
        [ -z "$HELDOUT_RESUME" ] || exec sha256sum <"$HELDOUT_RESUME/model"
        env | grep -c HELDOUT_S3
        until [ -e {go} ]; do sleep 0.1; done
        cp "$HELDOUT_INPUTS/data/rows" model; echo spare >spare; echo during the outage; echo '{event_line("a")}'
    """
    run = api.launch(command=script, inputs=[{"name": "data", "upload": upload}], outputs=["model"])
    api.wait_for_log(run, "0\n")
    s3.kill()
    go.touch()
    wait_until(lambda: "Could not store the last results" in first.output, what=lambda: first.output)
    s3.start()
    run = api.wait(run)
    assert (run["status"], api.log(run)) == ("succeeded", "0\nduring the outage\n")
    assert api.get(outputs_of(api, run)["model"]["url"]).content == content

    assert console.heldout("store", run["id"]).returncode == 0
    assert api.get(outputs_of(api, run)["spare"]["url"]).text == "spare\n"

    first.ctrl_c()
    assert first.wait(180) == 0
    assert api.patch(f"workers/{ids[second.name]}/", json={"draining": False}).ok
    resumed = api.wait(api.post(f"runs/{run['id']}/resume/", json={}).json())
    assert api.log(resumed).startswith(hashlib.sha256(content).hexdigest())
    assert resumed["worker"] != run["worker"]
    assert not [file for each in (console, *hosts) for file in (each.folder / "storage").iterdir()]

    (tmp_path / "bundle.zip").write_bytes(api.get(f"runs/{run['id']}/evidence/").content)
    assert console.heldout("verify", tmp_path / "bundle.zip").returncode == 0
    no_bucket = dict.fromkeys(s3.env, "")
    assert "does not keep its files in" in refusal(hosts[0].heldout("worker", env=no_bucket))
    assert "SignatureDoesNotMatch" in refusal(hosts[0].heldout("worker", env={"HELDOUT_S3_SECRET_KEY": "wrong"}))


def test_a_console_moves_to_a_bucket_only_with_its_files(s3, new_stack):
    stack = new_stack("--no-worker").start()
    run = stack.api.launch(external=True)
    assert stack.api.put(f"runs/{run['id']}/output-file/", params={"path": "model"}, data=b"weights").ok
    assert stack.stop() == 0
    assert "copy them all there first" in refusal(stack.heldout("up", "--port", 0, env=s3.env))

    shutil.copytree(stack.folder / "storage", s3.bucket, dirs_exist_ok=True)
    stack.env |= s3.env
    api = stack.start().api
    assert api.get(outputs_of(api, run)["model"]["url"]).content == b"weights"
    # The folder still holds the old files, and a worker must not add to them.
    assert "does not keep its files in" in refusal(stack.heldout("worker", env=dict.fromkeys(s3.env, "")))
