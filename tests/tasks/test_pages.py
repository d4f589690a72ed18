from playwright.sync_api import expect

from tests.support.browser import assert_accessible, screenshot
from tests.support.untidy import delimited, untidy_workbook
from tests.tasks.files import json_lines, sums
from tests.tasks.test_api import REWARD


def upload(page, label, name, content):
    page.get_by_label(label, exact=True).set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def test_an_untidy_workbook_becomes_a_task_set(browse, member):
    page = browse(member, "/tasks/new/")
    screenshot(page, "tasks-new")
    upload(page, "Files", "quiz.xlsx", untidy_workbook([("<b>Bond?</b>", "007"), *sums(range(70)), ("Last?", None)]))
    page.get_by_role("button", name="Upload and preview").click()
    expect(page.locator("#verdict")).to_contain_text("Row 86 of “Quiz” has no answer")
    expect(page.get_by_role("button", name="Import")).to_be_disabled()
    page.get_by_label("Name", exact=True).fill("New hires")
    screenshot(page, "tasks-columns")

    first = page.locator(".task-rows tr").first
    page.get_by_label("Answer", exact=True).select_option("topic")
    expect(first.locator(".answer")).to_have_text("café")
    page.get_by_label("Answer", exact=True).select_option("")
    page.get_by_label("Skip bad rows").check()
    expect(page.get_by_role("button", name="Import 71 tasks")).to_be_enabled()
    expect(first).to_contain_text("<b>Bond?</b>")
    assert_accessible(page)
    page.get_by_role("button", name="Import 71 tasks").click()

    expect(page.get_by_role("heading", name="New hires")).to_be_visible()
    assert "task_set=" in page.get_by_role("link", name="Build a recipe").get_attribute("href")
    screenshot(page, "tasks-detail")
    page.get_by_role("searchbox").fill("is 69")
    expect(page.locator(".task-rows .answer")).to_have_text(["138"])
    page.goto("/tasks/")
    screenshot(page, "tasks-list")

    page.get_by_role("link", name="Python graders").click()
    upload(page, "Python file", "mine.py", REWARD)
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("cell", name="reward", exact=True)).to_be_visible()
    screenshot(page, "tasks-graders")


def test_import_uses_the_columns_that_are_shown_before_the_preview_has_them(browse, member):
    rows = [
        (*pair, "train" if n % 2 else "test", "test" if n < 5 else "train") for n, pair in enumerate(sums(range(20)))
    ]
    page = browse(member, "/tasks/new/")
    upload(page, "Files", "sums.csv", delimited([("question", "answer", "split", "mine"), *rows]).encode())
    page.get_by_role("button", name="Upload and preview").click()
    page.get_by_label("Name", exact=True).fill("Sums")
    page.wait_for_url("**name=Sums*")
    assert "csrf" not in page.url
    with page.expect_navigation():
        page.get_by_label("Name", exact=True).press("Enter")
    assert not member.team.task_sets.exists()

    # No preview is answered from here on.
    page.route("**/*split=mine*", lambda route: None)
    page.get_by_label("Split column").select_option("mine")
    page.get_by_role("button", name="Import").click()
    expect(page.get_by_role("heading", name="Sums")).to_be_visible()
    made = member.team.task_sets.get()
    assert (made.report["mapping"]["split"], made.splits["held_out"]) == ("mine", 5)


def test_the_page_asks_about_a_column_that_the_model_would_not_see(browse, member):
    rows = [
        {"setup": f"Kim has {n} figs.", "then": "She eats two.", "question": "Left?", "answer": n} for n in range(8)
    ]
    page = browse(member, "/tasks/new/")
    upload(page, "Files", "figs.jsonl", json_lines(rows).encode())
    page.get_by_role("button", name="Upload and preview").click()
    expect(page.locator("#verdict")).to_contain_text("The column setup looks like part of the question")
    expect(page.get_by_role("button", name="Import")).to_be_disabled()
    screenshot(page, "tasks-asked")
    for label, column in {"Prompt": "setup", "Followed by": "then", "And then by": "question"}.items():
        page.get_by_label(label, exact=True).select_option(column)
    expect(page.locator(".task-rows tr").first).to_contain_text("Kim has 0 figs. She eats two. Left?")
    page.get_by_text("More options").click()
    screenshot(page, "tasks-options")
    page.get_by_role("button", name="Import 8 tasks").click()
    expect(page.get_by_text("setup + then + question")).to_be_visible()
