"""The page at `/`, in headless Chromium."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.observed import observed_door, rank_entry
from tests.support.scripted_pools import eventually
from wire_protocol.errors import RequestError

MARKUP = '<img src=x onerror="document.title=1"><b id="injected">&amp;</b></p><script>1</script>'
RANKS = [rank_entry("prefill-0", "prefill"), rank_entry(MARKUP, "decode", "draining")]
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(door, locked_door):
    """The servers start first, and stop last, as each briefly needs this thread's event loop."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is missing")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
        assert not faults


@pytest.fixture(scope="module")
def door(model):
    with observed_door(model, RANKS) as door:
        yield door


@pytest.fixture(scope="module")
def locked_door(model):
    with observed_door(model, RANKS, api_key="sésame") as door:
        yield door


def say(door, text, **options):
    """`say` runs an event loop, and Playwright has this thread's."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(door.say, text, **options).result()


def ask(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def test_the_page_shows_the_pools_and_markup_stays_text(door, page):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    say(door, MARKUP)
    page.goto(door.url)
    expect(page.locator("#health")).to_have_text("1 of 2 ranks ready")
    expect(page.locator("#prefill-pool")).to_contain_text("held30 %")
    expect(page.locator("#decode-pool .name b")).to_have_text(MARKUP)
    expect(page.locator(".bar span")).to_have_class(["queue", "prefill", "transfer", "decode"])

    ask(page, MARKUP)
    expect(page.locator("#receipt")).to_contain_text(f"{len(MARKUP) + 1} tokens")
    assert page.text_content("#asked") == page.text_content("#answer") == MARKUP
    assert page.locator("#injected, main img, main script").count() == 0
    assert page.title() == "Twinpool"
    expect(page.locator("#ttft-plot .legend")).to_contain_text("p50375 ms")
    assert all(url.startswith(f"{door.url}/") for url in fetched)


def test_an_answer_can_fail_or_be_stopped(door, page):
    page.goto(door.url)
    say(door, "Hello", pause_after=2, error=RequestError(MARKUP, status=500))
    ask(page, "Hi")
    expect(page.locator("#try-problem")).to_have_text(MARKUP)
    say(door, "Hello", pause_after=2)
    page.get_by_text("Complete", exact=True).click()
    ask(page, "Hi")
    expect(page.locator("#answer")).to_have_text("He")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#receipt")).to_have_text("Stopped")
    eventually(lambda: door.pools.tickets[-1].cancelled)
    assert len(door.pools.last.input_ids) == len("Hi")


def test_the_page_asks_for_the_key(locked_door, page):
    say(locked_door, "Hello")
    page.goto(locked_door.url)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-problem")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("API key").fill("sésame")
    page.keyboard.press("Enter")
    ask(page, "Hi")
    expect(page.locator("#answer")).to_have_text("Hello")
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#unlock")).to_be_visible()


def test_only_the_pages_own_files_are_open(door, locked_door):
    index = locked_door.call("/")
    assert index.status == 200
    assert "default-src 'none'" in index.headers["Content-Security-Policy"]
    assert "unsafe" not in index.headers["Content-Security-Policy"]
    for path in ("/overview", "/metrics", "/page/../overview", "/page/absent.js"):
        assert locked_door.call(path).status == 401
    assert door.call("/overview", headers={"Origin": "http://other.test"}).status == 403
    assert door.call("/overview", headers={"Host": "other.test"}).status == 403
