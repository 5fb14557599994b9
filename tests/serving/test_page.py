"""The chat page in headless Chromium, on a phone's screen."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from vocabularies import turns

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture
def page(url):
    """With its settings open, and greedy. It may load nothing from elsewhere, and log no error."""
    with sync_playwright() as playwright:
        # No name is looked up, so the browser itself reaches nothing but the server.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        page, faults = browser.new_page(viewport={"width": 360, "height": 640}), []
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.goto(url)
        expect(page.get_by_placeholder("Write a message")).to_be_visible()
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Temperature").fill("0")
        yield page
        assert not faults


def say(page, text):
    """Returns the body of the request."""
    page.get_by_label("Your text").fill(text)
    with page.expect_request("**/completions") as request:
        page.get_by_role("button", name="Send").click()
    return request.value.post_data_json


def test_a_chat_keeps_its_history_and_its_text_stays_text(page):
    say(page, "html")
    expect(page.locator(".assistant")).to_have_text(reply := "<img src=x onerror=alert(1)><b>")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("5")
    body = say(page, long := "<i>" + "w" * 200)
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, *turns("html", reply, long)]
    assert (body["temperature"], body["max_tokens"], body["stream"]) == (0, 5, True)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.locator("#log img, #log b, #log i").count() == 0
    assert page.evaluate("[document.documentElement.scrollWidth, log.scrollWidth]") == [360, 360]
    page.get_by_role("button", name="New").click()
    assert say(page, "hi")["messages"][1:] == turns("hi")


def test_a_completion_streams_and_can_be_stopped(page):
    # With this penalty the text never ends, and with so many choices waiting the reply stays open.
    endless = {"repetition_penalty": 0.001, "n": 100}
    page.route("**/completions", lambda x: x.continue_(post_data=x.request.post_data_json | endless))
    page.get_by_label("Mode").select_option("Completion")
    assert say(page, "u:la")["prompt"] == "u:la"
    expect(page.locator(".assistant")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".completion")).to_contain_text("u:la")
    expect(page.get_by_role("status")).to_be_empty()


def test_an_error_is_shown_and_the_text_comes_back(page):
    say(page, long := "a" * 3000)
    expect(page.get_by_role("status")).to_contain_text("The context holds 2,048 tokens")
    expect(page.get_by_label("Your text")).to_have_value(long)
    expect(page.get_by_role("log")).to_be_empty()
