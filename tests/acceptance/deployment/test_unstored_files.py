"""A job's files on full disks, past the limit of outputs, and in Docker."""

from contextlib import suppress

from tests.support.browser import assert_accessible, screenshot
from tests.support.docker_engine import IMAGE
from tests.support.jobs import outputs_of, small_file_system

MIB = 2**20


def test_an_output_larger_than_half_the_free_disk_is_stored(new_stack, tmp_path):
    with small_file_system(tmp_path / "disk", 400):
        stack = new_stack(folder=tmp_path / "disk/data").start()
        run = stack.api.wait(stack.api.launch(command="head -c 200M /dev/urandom >model.pt; sleep 4", outputs=["*.pt"]))
        assert (run["status"], outputs_of(stack.api, run)["model.pt"]["size"]) == ("succeeded", 200 * MIB)
        assert stack.heldout("pull", run["id"], "-o", tmp_path / "pulled").returncode == 0
        assert stack.api.post("uploads/?name=data", data=bytes(150 * MIB)).status_code == 507
        assert stack.stop() == 0


def test_a_run_ends_though_the_storage_is_full_and_its_files_are_stored_later(new_stack):
    stack = new_stack()
    with small_file_system(stack.folder / "storage", 20):
        api, ballast = stack.start().api, stack.folder / "storage/ballast"
        with suppress(OSError):
            ballast.write_bytes(bytes(20 * MIB))
        run = api.wait(api.launch(command="echo last words; head -c 9M /dev/zero >model.pt", outputs=["model.pt"]))
        files = api.read(f"runs/{run['id']}/unstored/")["files"]
        assert [(file["path"], "no room" in file["reason"]) for file in files] == [("model.pt", True), ("_log/0", True)]
        refused = stack.heldout("store", run["id"])
        assert (refused.returncode, "has no room" in refused.stderr) == (1, True)
        ballast.unlink()
        assert stack.heldout("store", run["id"]).returncode == 0
        outputs = outputs_of(api, run)
        assert outputs["model.pt"]["size"] == 9 * MIB
        assert api.get(outputs["_log/0"]["url"]).text.startswith("last words\n")


def test_files_past_the_ten_thousandth_are_stored_with_one_click(start_stack, browse_stack):
    stack = start_stack()
    script = "mkdir out; cd out; for n in $(seq 10002); do echo >$n; done; echo weights >model.pt; echo 1 >../note"
    run = stack.api.wait(stack.api.launch(command=script, outputs=["out"]), timeout=900)
    page = browse_stack(stack, f"/runs/{run['id']}/")
    screenshot(page, "unstored-overview")
    page.get_by_role("link", name="See them").click()
    assert page.get_by_text("A run keeps at most 10,000 outputs").count() == 3
    screenshot(page, "unstored")
    assert_accessible(page)
    page.get_by_role("button", name="Store them all").click()
    page.locator("#unstored").wait_for(state="detached")
    assert len(outputs_of(stack.api, run)) == 10_004


def test_a_container_keeps_its_last_whole_checkpoint_and_its_other_files(engine, start_stack):
    stack = start_stack(env={"DOCKER_HOST": engine.host})
    script = "echo spare >/tmp/spare; echo old >ckpt; sleep 8; exec 3>ckpt; echo new >&3; sleep 4; echo open; sleep 600"
    run = stack.api.launch(command=script, image=IMAGE, outputs=["ckpt"])
    stack.api.wait_for_log(run, "open")
    stack.api.stop(run)
    assert stack.heldout("store", stack.api.wait(run)["id"]).returncode == 0
    contents = {path: stack.api.get(row["url"]).text for path, row in outputs_of(stack.api, run).items()}
    assert contents == {"ckpt": "old\n", "_unfinished/ckpt": "new\n", "_tmp/spare": "spare\n"}
