"""From a zip and a spreadsheet to a verified comparison, in Chromium, with a real worker and a tiny random model."""

import re

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from tests.evidence.builders import files_of
from tests.evidence.builders import zipped as bag
from tests.journeys.test_recipe import HALF_THE_CORES, PATIENCE, run_id
from tests.media.files import saved, tone, zipped
from tests.support.browser import assert_accessible, screenshot
from tests.support.untidy import workbook
from tests.training.multimodal import save_media_model

ROWS, HELD_OUT = 48, 6
LOADED = {"img": "image => image.naturalWidth > image.naturalHeight", "audio": "sound => sound.duration > 0"}


def photo(number):
    """Dots in a row, saved on its side as a phone does."""
    image, exif = Image.new("RGB", (180, 60), (250 - number, 240, 200 + number)), Image.Exif()
    for dot in range(number % 4 + 1):
        ImageDraw.Draw(image).circle((25 + 42 * dot, 30), 15, "crimson")
    exif[0x0112] = 6
    return saved(image.rotate(90, expand=True), "JPEG", exif=exif)


KINDS = {
    "img": ("smolvlm", "IMG_{}.JPG", photo, "How many dots?", lambda n: n % 4 + 1),
    "audio": ("qwen2-audio", "{}.flac", lambda n: tone(200 + 20 * n, 0.5, 44_100, "FLAC"), "Low?", lambda n: n // 24),
}


def assert_shown(page, tag, name):
    """The browser has decoded the file, and a picture is upright."""
    first = page.locator(f".media {tag}").first
    first.scroll_into_view_if_needed()
    if tag == "audio":
        first.evaluate("sound => { sound.muted = true; return sound.play() }")
    page.wait_for_function(LOADED[tag], arg=first.element_handle())
    assert_accessible(page)
    screenshot(page, f"{tag}-{name}")


@pytest.mark.parametrize("tag", KINDS)
def test_a_zip_and_a_spreadsheet_become_a_comparison(start_stack, browse_stack, tmp_path, tag):
    family, name, make, question, answer = KINDS[tag]
    model = save_media_model(family, tmp_path / "tiny")
    stack = start_stack(*HALF_THE_CORES, env={"HELDOUT_INPUT_FOLDERS": f"tiny={model}"})
    (tmp_path / "files.zip").write_bytes(zipped({f"files/{name.format(n)}": make(n) for n in range(ROWS)}))
    rows = [("File", "Question", "Answer"), *((name.format(n), question, answer(n)) for n in range(ROWS))]
    (tmp_path / "Quiz.xlsx").write_bytes(workbook({"Sheet1": rows}))

    page = browse_stack(stack, "/tasks/new/")
    page.get_by_label("Files", exact=True).set_input_files([tmp_path / "files.zip", tmp_path / "Quiz.xlsx"])
    page.get_by_role("button", name="Upload and preview").click()
    assert_shown(page, tag, "preview")
    page.get_by_role("button", name=f"Import {ROWS} tasks").click()
    page.wait_for_url(re.compile("/tasks/[-0-9a-f]{36}/"))
    assert_shown(page, tag, "task-set")

    page.get_by_role("link", name="Build a recipe").click()
    page.get_by_label("An operator's folder").check()
    page.get_by_role("textbox", name="Tokens in a reply").fill("4")
    page.get_by_label("Brevity is the aim").check()
    page.get_by_role("button", name="Save and qualify").click()
    page.wait_for_url(re.compile("/recipes/quiz(@|%40)1/"))
    recipe_page = page.url

    page.get_by_role("button", name="Try it").click()
    assert_shown(page, tag, "try-it")
    page.get_by_role("button", name="Play the reference move").click()
    expect(page.locator("#judgement")).to_contain_text("Passed")

    page.goto(recipe_page)
    page.get_by_label("Held-out tasks").fill(str(HELD_OUT))
    page.get_by_label("Training steps").fill("2")
    page.get_by_role("button", name="Launch").click()
    run = run_id(page)
    comparison = stack.api.comparison(run, PATIENCE)
    assert (comparison["trust"], comparison["pairs"]) == ("verified", HELD_OUT), stack.api.run(run)["reason"]
    expect(page.locator("#verdict")).to_contain_text("Verified")
    page.goto(f"/runs/{run}/attempts/1/")
    assert_shown(page, tag, "attempt")

    bundle = tmp_path / "bundle.zip"
    bundle.write_bytes(page.request.get(f"/runs/{run}/evidence/").body())
    assert stack.heldout("verify", bundle).returncode == 0
    files = files_of(bundle.read_bytes())
    held = [path for path in files if path.startswith("data/media/")]
    assert len(held) > HELD_OUT
    bundle.write_bytes(bag(files | {held[0]: files[held[1]]}))
    refused = stack.heldout("verify", bundle)
    assert refused.returncode and f"{held[0]} was changed" in refused.stdout + refused.stderr
