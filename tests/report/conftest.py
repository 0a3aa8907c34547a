import pytest
from playwright.sync_api import sync_playwright

from skinray.report import write_report
from tests.support.programs import require_program


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline_arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=offline_arguments)


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that writes a report and opens it. The page must cause no error, dialog or request."""
    page = browser.new_page()
    unexpected_events = []
    for event_name in ("pageerror", "dialog", "console"):
        page.on(event_name, lambda event: unexpected_events.append(event))
    page.on("request", lambda request: request.url.endswith("page.html") or unexpected_events.append(request.url))

    def write_and_open(source, **options):
        write_report(source, tmp_path / "page.html", **options)
        page.goto((tmp_path / "page.html").as_uri())
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        return page

    yield write_and_open
    page.close()
    assert not unexpected_events
