"""Fixtures that open a report page in headless Chromium."""

import shutil

import pytest

HTML_INJECTION = '</script><img src="missing.png" onerror="document.title=1"><!-- {{ 7 * 7 }}'
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")  # while Playwright runs, no other test in the process can start it
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser):
    """A function that opens an HTML file. The test fails if the page requests another URL or logs a message."""
    page = browser.new_page()
    opened_urls, requested_urls, errors = [], [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: errors.append(message.text))

    def open_file(path):
        opened_urls.append(path.as_uri())
        page.goto(opened_urls[-1])
        return page

    yield open_file
    page.close()
    assert requested_urls == opened_urls
    assert errors == []
