"""`heldout token`, and a token that expires under a job, against a real console."""

import json


def test_a_token_is_created_listed_and_revoked(shell):
    key = shell.heldout("token", "create", "nightly", "--days", "never").stdout.strip()
    listed = shell.heldout("token", "ls", env={"HELDOUT_TOKEN": key}).stdout
    [row] = [line.split() for line in listed.splitlines() if line.startswith(key[:10])]
    assert row[-2:] == ["never", "nightly"] and row[2] != "never"
    shell.heldout("token", "revoke", key[:10])
    assert "revoked" in shell.heldout("ls", env={"HELDOUT_TOKEN": key}, status=2).stderr
    assert "no such token" in shell.heldout("token", "revoke", "nightly", status=2).stderr


def test_a_job_whose_token_expires_is_delivered_whole(shell, stack):
    token = json.loads(shell.heldout("token", "create", "--json", "expiring").stdout)
    env = {"HELDOUT_TOKEN": token["token"]}
    job = "until [ -e expired ]; do sleep 0.1; done; echo afterwards; printf weights >model"
    process = shell.start("run", "--here", "--output", "model", "--", job, env=env)
    run_id = shell.run_id_of(process)
    stack.sql("UPDATE teams_token SET expires_at = now() WHERE id = %s", token["id"])
    shell.write("expired", "")
    assert "spool" not in shell.end(process).stderr
    assert stack.api.run(run_id)["status"] == "succeeded"
    assert "afterwards" in stack.api.get(f"runs/{run_id}/logs/").text
    assert stack.api.get(f"runs/{run_id}/outputs/model").text == "weights"
    assert "This token expired on" in shell.heldout("ls", env=env, status=2).stderr
