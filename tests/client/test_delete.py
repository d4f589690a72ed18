"""`heldout delete`, against a running console."""

from tests.support.waiting import wait_until

SAVES = ["sh", "-c", "echo weights > model.bin; echo unclaimed > other.txt"]


def test_a_run_and_its_upload_are_deleted_after_saying_what_depends_on_them(shell, stack):
    upload = stack.api.post("uploads/", params={"name": "to-delete.csv"}, data=b"rows").json()
    inputs = [{"name": "rows", "upload": upload["id"]}]
    run = stack.api.launch(command=SAVES, name="Doomed", outputs=["model.bin"], inputs=inputs)
    stack.api.comparison(run)
    assert upload["id"] in shell.heldout("uploads").stdout
    refused = shell.heldout("delete", "--upload", "to-delete.csv", status=2).stderr
    assert "The run Doomed depends on it" in refused and "--force" in refused
    assert shell.json("delete", run["id"], "--dry-run")["deleted"] is False
    assert list(stack.folder.rglob(run["id"]))
    assert shell.heldout("delete", run["id"][:8]).stdout == "Doomed was deleted.\n"
    assert stack.api.get(f"runs/{run['id']}/").status_code == 404
    wait_until(lambda: not list(stack.folder.rglob(f"*{run['id']}*")), what="its files to go, on the worker too")
    assert shell.json("delete", "--upload", "to-delete.csv")["deleted"] is True
    assert "has no upload" in shell.heldout("delete", "--upload", upload["id"], status=2).stderr
