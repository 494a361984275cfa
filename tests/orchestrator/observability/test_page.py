"""The page at `/`, in headless Chromium."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator.observability.monitor import Monitor
from orchestrator.observability.overview import overview
from orchestrator.router.contract import Route
from tests.support.observed import finish_request, observed_endpoint, rank_entry
from tests.support.scripted_pools import ScriptedHandle, eventually
from wire_protocol.errors import RequestError

MARKUP = '<img src=x onerror="document.title=1"><b id="injected">&amp;</b></p><script>1</script>'
RANKS = [rank_entry("prefill-0", "prefill"), rank_entry(MARKUP, "decode", "draining")]
PAIR = [rank_entry("prefill-0", "prefill"), rank_entry("decode-0", "decode")]
PHONE = {"width": 390, "height": 844}
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(endpoint, locked_endpoint):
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
def endpoint(model):
    with observed_endpoint(model, RANKS) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def locked_endpoint(model):
    with observed_endpoint(model, RANKS, api_key="sésame") as endpoint:
        yield endpoint


def say(endpoint, text, **options):
    """`say` runs an event loop, and Playwright has this thread's."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(endpoint.say, text, **options).result()


def ask(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def show(page, endpoint, monitor, ranks=PAIR):
    """Opens the page on a monitor that only this test's thread touches."""
    body = msgspec.json.encode(overview(monitor, ranks))
    page.route("**/overview", lambda route: route.fulfill(body=body))
    page.goto(endpoint.url)


def expect_to_see_the_end(page, selector):
    page.wait_for_function(
        """(element) => {
            const [end, pane] = [element, element.parentNode].map((e) => e.getBoundingClientRect());
            return end.height && end.bottom > pane.top && end.bottom <= pane.bottom + 1;
        }""",
        arg=page.query_selector(selector),
    )


def test_the_page_shows_the_pools_and_markup_stays_text(endpoint, page):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    say(endpoint, MARKUP)
    page.goto(endpoint.url)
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
    assert all(url.startswith(f"{endpoint.url}/") for url in fetched)


def test_an_answer_can_fail_or_be_stopped(endpoint, page):
    page.goto(endpoint.url)
    say(endpoint, "Hello", pause_after=2, error=RequestError(MARKUP, status=500))
    ask(page, "Hi")
    expect(page.locator("#try-problem")).to_have_text(MARKUP)
    say(endpoint, "Hello", pause_after=2)
    page.get_by_text("Complete", exact=True).click()
    ask(page, "Hi")
    expect(page.locator("#answer")).to_have_text("He")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#receipt")).to_have_text("Stopped")
    eventually(lambda: endpoint.pools.handles[-1].cancelled)
    assert len(endpoint.pools.last.input_ids) == len("Hi")


def test_the_end_of_an_answer_or_an_error_is_in_view_after_a_long_prompt(endpoint, page):
    page.set_viewport_size(PHONE)
    page.goto(endpoint.url)
    say(endpoint, "Hello")
    ask(page, "word\n" * 120)
    expect(page.locator("#receipt")).to_contain_text("6 tokens")
    expect_to_see_the_end(page, "#answer")
    expect(page.locator("#cut")).to_be_hidden()
    say(endpoint, "Hello", pause_after=0, error=RequestError("No room.", status=503))
    ask(page, "word\n" * 120)
    expect_to_see_the_end(page, "#try-problem")
    say(endpoint, "more " * 60)
    ask(page, "Go on")
    expect(page.locator("#cut")).to_have_text("Cut off: this is as long as this page allows.")
    expect_to_see_the_end(page, "#cut")


def test_a_double_click_sends_once_and_stops_nothing(endpoint, page):
    page.goto(endpoint.url)
    say(endpoint, "Hello", pause_after=2)
    before = len(endpoint.pools.handles)
    page.get_by_label("Prompt").fill("Hi")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#answer")).to_have_text("He")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert [handle.cancelled for handle in endpoint.pools.handles[before:]] == [False]


def test_a_recovered_request_tells_where_it_ran_without_a_mouse(endpoint, page, monkeypatch):
    monitor = Monitor()
    record = finish_request(monitor)
    record.place("prefill-0 rank 0", "prefill-0 rank 0")
    record.recoveries = 1
    show(page, endpoint, monitor)
    expect(page.locator("td.workers")).to_have_text("prefill-0 → decode-0, then prefill-0")
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name="first").press("Enter")
    expect(page.locator(".details")).to_contain_text("then prefill-0 rank 0 · recovered once")
    page.keyboard.press("Enter")
    expect(page.locator(".details")).to_have_count(0)

    route = Route(prefill_worker="prefill-0", decode_worker="prefill-0", attempts=2)
    monkeypatch.setattr(ScriptedHandle, "route", lambda *_: route)
    say(endpoint, "Hello")
    ask(page, "Hi")
    expect(page.locator("#receipt")).to_contain_text("recovered once, ended on prefill-0")


def test_a_server_that_is_stopping_is_not_green_and_lists_its_refusals(endpoint, page):
    monitor = Monitor()
    monitor.is_stopping = True
    monitor.refuse(MARKUP, 503)
    show(page, endpoint, monitor)
    expect(page.locator("#health")).to_have_text("Stopping")
    expect(page.locator("tbody .ending")).to_have_text("refused")
    page.locator("tbody tr").click()
    expect(page.locator(".details")).to_contain_text(f"Refused: {MARKUP}")
    assert page.locator(".good, #injected").count() == 0


def test_each_pool_has_its_latency_and_each_slot_its_targets(endpoint, page):
    monitor = Monitor()
    for gap_target in (0.2, 0.4):
        monitor.history.latest.start -= 10
        finish_request(monitor, ttft_target=9, gap_target=gap_target)
    show(page, endpoint, monitor)
    first_token, gap = "First tokenmedian375 msworst375 mstarget9 s", "Token gapmedian250 ms"
    expect(page.locator("#prefill-pool .latency")).to_have_text(first_token)
    expect(page.locator("#decode-pool .latency > *")).to_contain_text([gap])
    expect(page.locator("#ttft-plot svg")).to_contain_text("↑ target 9 s")
    expect(page.locator("#gap-plot svg")).to_contain_text("target 400 ms")
    line = page.get_attribute("#gap-plot .target", "d")
    earlier, later = map(float, re.findall(r",([\d.]+)H", line))
    assert later < earlier

    show(page, endpoint, monitor, [rank | {"role": "decode"} for rank in PAIR])
    expect(page.locator("#decode-pool .latency > *")).to_contain_text([first_token, gap])
    expect(page.locator("#prefill-pool .latency")).to_be_empty()


def test_the_page_asks_for_the_key_and_fits_a_phone(locked_endpoint, page):
    page.set_viewport_size(PHONE)
    say(locked_endpoint, "Hello")
    page.goto(locked_endpoint.url)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-problem")).to_have_text("The server refused that key.")
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("API key").fill("sésame")
    page.keyboard.press("Enter")
    ask(page, "Hi")
    expect(page.locator("#answer")).to_have_text("Hello")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator("#model").bounding_box()["width"] > 200
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#unlock")).to_be_visible()


def test_only_the_pages_own_files_are_open(endpoint, locked_endpoint):
    index = locked_endpoint.call("/")
    assert index.status == 200
    assert "default-src 'none'" in index.headers["Content-Security-Policy"]
    assert "unsafe" not in index.headers["Content-Security-Policy"]
    for path in ("/overview", "/metrics", "/page/../overview", "/page/absent.js"):
        assert locked_endpoint.call(path).status == 401
    assert endpoint.call("/overview", headers={"Origin": "http://other.test"}).status == 403
    assert endpoint.call("/overview", headers={"Host": "other.test"}).status == 403
