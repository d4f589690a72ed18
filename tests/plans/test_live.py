import tarfile

from playwright.sync_api import expect


def test_an_uploaded_archive_and_input_run_on_a_real_worker(stack, browse_stack, tmp_path):
    (tmp_path / "job.sh").write_text('cat "$HELDOUT_INPUTS/words/words.txt"; echo " $GREETING"')
    (tmp_path / "words.txt").write_text("crane")
    with tarfile.open(tmp_path / "code.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "job.sh", "job.sh")

    page = browse_stack(stack, "/new/")
    page.get_by_role("textbox", name="Command", exact=True).fill("sh \\\n  job.sh")
    page.get_by_label("Upload an archive").check()
    page.get_by_label("Zip or tar file").set_input_files(tmp_path / "code.tar.gz")
    page.get_by_role("button", name="Add an input").click()
    page.get_by_label("File", exact=True).set_input_files(tmp_path / "words.txt")
    page.get_by_label("Environment variables").fill("GREETING='and hello'")
    page.get_by_label("Spending limit").fill("1,5")
    expect(page.locator("#launch-preview")).to_contain_text("“1,5” is ambiguous")
    page.get_by_label("Spending limit").fill("$1.50")
    expect(page.locator("#launch-preview")).to_contain_text("No blockers")
    page.get_by_role("button", name="Launch").click()

    page.wait_for_url("**/runs/*/")
    run = stack.api.wait(stack.api.read(f"runs/{page.url.split('/')[-2]}/"))
    assert run["status"] == "succeeded"
    assert "crane and hello" in stack.api.log(run)
