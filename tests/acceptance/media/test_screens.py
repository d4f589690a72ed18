"""A real X server and Chromium. The player knows the instruction, and reads all else off the screenshots."""

import csv
import io
import re
import shutil
import subprocess
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from environments import media
from environments.check import check_environment
from environments.episodes import Reply
from environments.host.client import HostedEnvironment, recite
from runs.protocol.media import media_in
from scripts.steps import apt_install
from tests.acceptance.frameworks import kit
from tests.support.browser import screenshot

PACKAGES = {"Xvfb": "xvfb", "xdotool": "xdotool", "tesseract": "tesseract-ocr"}
ZOOM, HOUR = 3, 3600


@pytest.fixture(scope="module")
def desktop():
    if not all(map(shutil.which, PACKAGES)):
        assert apt_install(*PACKAGES.values(), "fonts-dejavu-core"), f"Install {', '.join(PACKAGES.values())}."
    with HostedEnvironment("desktop", "errands") as hosted:
        yield hosted


def words_on(picture):
    """Each word that Tesseract reads, with its middle."""
    pixels = np.asarray(media.open_image(picture))
    # Text is black on grey. Among the dark colours around it, Tesseract would take buttons for pictures.
    image = Image.fromarray(np.where(pixels[..., 0] == pixels[..., 2], pixels[..., 1], 255).astype("uint8"))
    image = image.resize((ZOOM * image.width, ZOOM * image.height)).point(lambda level: 255 * (level > 110))
    image.save(png := io.BytesIO(), "PNG")
    command = [shutil.which("tesseract"), "-", "-", "--psm", "11", "tsv"]
    table = subprocess.run(command, input=png.getvalue(), capture_output=True, env={"OMP_THREAD_LIMIT": "1"}).stdout
    rows = csv.DictReader(table.decode().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
    axes = (("left", "width"), ("top", "height"))
    return {row["text"]: [(int(row[at]) + int(row[size]) // 2) // ZOOM for at, size in axes] for row in rows}


def errand(instruction, words):
    """The actions. `words` holds what is on the screen now."""

    def click(word, right=0, down=0):
        x, y = next(middle for text, middle in words.items() if word in text)
        return f"click {x + right} {y + down}"

    name, *other = re.findall(r'"(.+?)"', instruction)
    yield click("Files")
    yield click(name.removesuffix(".txt"))
    if instruction.startswith("Delete"):
        yield click("Delete")
    elif instruction.startswith("Rename"):
        yield click("New", down=30)
        yield f"type {other[0]}"
        yield click("Rename")
    else:
        yield click("Open")
        code = next(text for text in words if re.fullmatch(r"\d{4}", text))
        yield click("Editor")
        yield click("name", right=100)
        yield f"type {other[0]}"
        yield "press Tab"
        yield f"type {code}"
        yield click("Save")
    yield "done"


def test_a_player_that_only_sees_screenshots_passes_and_a_silent_one_fails(desktop):
    drawn, words = kit.first_tasks(desktop, 50), {}
    for start in ("Delete", "Rename", "The file"):
        task = next(task for task in drawn if task.prompt.startswith(start))
        actions = errand(task.prompt, words)

        def player(episode, actions=actions):
            words.clear()
            words.update(words_on(*media_in(episode.messages[-1])))
            return next(actions)

        kit.assert_scripted_passes(desktop, [task], player)
    kit.assert_silent_fails(desktop, drawn[:3])


def test_an_errand_fails_if_it_is_unsaved_or_changes_anything_else(desktop):
    task = next(task for task in desktop.tasks(0) if task.prompt.startswith("Save"))
    *actions, save, done = kit.assert_scripted_passes(desktop, [task])[0].replies
    deleting = map(Reply, ("click 58 20", "click 150 100", "click 395 144"))
    keys = map(Reply, ("click 250 300", "type --help $HOME", "press ArrowLeft", "press Space", "press Enter", "type é"))
    scripts = [[*actions, done], [*actions, save, *deleting, done], [*actions, save, *keys, done]]
    assert [each.ending.reward for each in recite(desktop, [task] * 3, scripts)] == [0, 0, 1]


def test_the_desktop_passes_the_check_and_repeats_pixel_for_pixel(desktop):
    findings = {each.key: each.result for each in check_environment(desktop, sample=12).findings}
    assert set(findings.values()) == {"passed", "skipped"} and findings["deterministic"] == "passed", findings


@pytest.mark.parametrize("page", ["click-button", "click-checkboxes", "click-option", "enter-text", "login-user"])
def test_a_page_is_solved_by_its_pixels_and_repeats(page):
    with HostedEnvironment("miniwob", f"{page}.screenshots") as hosted:
        report = check_environment(hosted, list(islice(hosted.tasks(0), 6)), counting_seconds=0)
    findings = {each.key: each.result for each in report.findings}
    assert [findings[key] for key in ("right", "junk", "deterministic")] == ["passed"] * 3, report


@pytest.mark.timeout(HOUR)
@pytest.mark.parametrize("entry", ["desktop.errands", "miniwob.click-button.screenshots"])
def test_it_can_be_tried_and_smolvlm_completes_all_three_phases(desktop, stack, browse_stack, entry):
    page, api = browse_stack(stack, f"/catalog/{entry}/"), stack.api
    page.get_by_role("button", name="Try it").click()
    page.get_by_label("Your reply").fill("click 58 20", timeout=1000 * HOUR)
    page.keyboard.press("Enter")
    expect(page.locator(".transcript img")).to_have_count(2, timeout=60_000)
    screenshot(page, f"try-{entry}")

    sizes = {
        "prompt": {"max_new_tokens": 12, "max_turns": 2},
        "trainer": {"prompts_per_step": 1, "samples_per_prompt": 2},
        "qualification": {"tasks": 2, "steps": 1},
    }
    saved = api.post("recipes/", json={"id": entry.partition(".")[0], "environment": {"catalog": entry}, **sizes})
    run = api.post(f"recipes/{saved.json()['id']}/qualify/").json()
    comparison, run = api.comparison(run, HOUR), api.run(run)
    print(api.log(run)[-3000:])
    assert (run["status"], comparison["trust"]) == ("succeeded", "verified")
    assert [bool(each["attempts"] and not each["errors"]) for each in run["phases"].values()] == [True] * 3
