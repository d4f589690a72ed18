"""Real Chromium. A test fails if one of its pages throws, breaks the content policy or logs an error."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from django.db import connections

from console.services.access import sign_in_link
from tests.support.stack import SIGN_IN_LINK

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic"]
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def chromium():
    """For a module and no longer: while Playwright runs, Django takes this thread for an asynchronous one."""
    from playwright.sync_api import expect, sync_playwright

    program = os.environ.get("HELDOUT_TEST_CHROMIUM") or next(filter(None, map(shutil.which, PROGRAMS)), None)
    expect.set_options(timeout=PATIENCE_MS)
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=3 * PATIENCE_MS)
        yield browser
        browser.close()
        connections.close_all()


@pytest.fixture
def open_page(chromium):
    """`open_page(url)` is a page in a browser context of its own, on which `goto` takes paths.

    A test that means to cause errors looks at `page.errors`, and clears it.
    """
    pages = []

    def open_at(url, width=1440, height=900, dark=False, **options):
        context = chromium.new_context(
            base_url="{}://{}".format(*urlsplit(url)),
            viewport={"width": width, "height": height},
            color_scheme="dark" if dark else "light",
            **options,
        )
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: _note(page, message))
        pages.append(page)
        page.goto(url)
        return page

    yield open_at
    errors = [error for page in pages for error in page.errors]
    for page in pages:
        page.context.close()
    assert not errors, "The browser reported errors:\n" + "\n".join(errors)


@pytest.fixture
def browse(live_server, transactional_db, settings, open_page):
    """`browse(member, path)` is a signed-in page of a server in this process; `browse(None, path)` is signed out."""
    settings.PUBLIC_URL = live_server.url

    def page_for(member, path="/", **options):
        if member is None:
            return open_page(live_server.url + path, **options)
        # The first page asks a new user to set a password, which would be in every test's way.
        page = press_sign_in(open_page(sign_in_link(member), **options))
        page.goto(path)
        return page

    return page_for


@pytest.fixture
def browse_stack(open_page):
    """`browse_stack(stack, path)` is a page of a running console, signed in as its first owner."""

    def page_for(stack, path="/", **options):
        added = stack.heldout("adduser", "owner", "--team", "default", "--role", "owner")
        assert added.returncode == 0, added.stderr
        page = press_sign_in(open_page(SIGN_IN_LINK.search(added.stdout)[0], **options))
        page.goto(path)
        return page

    return page_for


def press_sign_in(page):
    """On the page of a sign-in link."""
    with page.expect_navigation():
        page.get_by_role("button", name="Sign in as").click()
    return page


def assert_accessible(page):
    from axe_playwright_python.sync_playwright import Axe

    # Axe would fetch the style sheets again, to look for nothing that these pages have.
    results = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
    assert not results.violations_count, f"{page.url}\n{results.generate_report()}"


def screenshot(page, name):
    """Saves the whole page as NAME.png in the folder HELDOUT_TEST_SCREENSHOTS, if that is set."""
    if folder := os.environ.get("HELDOUT_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True, caret="initial")


def _note(page, message):
    # A 401 tells a page that polls to reload, and whether a poll meets a sign-out is chance.
    if message.type == "error" and "status of 401" not in message.text:
        page.errors.append(f"{message.text} ({message.location['url']})")
