"""The live page, in Chromium."""

import re
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from baton.config import AccessConfig
from tests.support.clusters import in_process

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="document.title=1"><b id="planted">é</b> &amp; </span>'


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        # No name resolves, so that the browser's own services call nobody.
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture(scope="module")
def cluster(tiny):
    with in_process(tiny, intake={"served_model_name": f'{MARKUP} \\ "'}) as cluster:
        yield cluster


@contextmanager
def opened(browser, cluster, **options):
    """The page must raise nothing, break no rule of its policy, and call only its own router."""
    with browser.new_page(**options) as page:
        problems = []
        urls = []
        home = str(cluster.http.base_url)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(home)
        yield page
        assert [each for each in problems if not each.startswith("Failed to load resource")] == []
        assert [url for url in urls if not url.startswith(home) or "?" in url] == []


def send(page, prompt, max_tokens):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send").click()


def legend(page, title):
    return page.locator(".chart", has_text=title).locator(".legend b")


def test_a_prompt_shows_its_reply_its_timeline_and_its_load_and_markup_stays_text(browser, cluster):
    with opened(browser, cluster) as page:
        expect(page.locator("#state")).to_have_text("serving")
        expect(page.locator(".worker h3")).to_have_text([worker["id"] for worker in cluster.workers()])
        expect(legend(page, "KV handed off")).to_have_text("0 B")
        expect(legend(page, "Time to first token")).to_have_text(["–", "–"])
        send(page, MARKUP, 12)
        expect(page.locator("#timeline b")).to_have_text(["queue", "prefill", "transfer", "decode"])
        expect(page.locator("#timeline .quiet")).to_have_text(["router", "context-0", "generation-1", "generation-1"])
        expect(legend(page, "Time to first token")).to_have_text([re.compile(r"^[\d.]+ m?s$")] * 2)
        expect(legend(page, "KV handed off")).to_have_text(re.compile(r"^[1-9][\d.]* k?B$"))
        assert page.locator(".chart", has_text="KV handed off").locator(".line").bounding_box()["height"] > 20
        lefts = [bar.bounding_box()["x"] for bar in page.locator("#timeline .track span").all()]
        assert lefts == sorted(lefts) and lefts[0] < lefts[-1]

        expected = cluster.complete(MARKUP, max_tokens=12, temperature=0)
        assert page.locator("#answer").text_content() == MARKUP + expected["choices"][0]["text"]
        assert f"{expected['usage']['completion_tokens']} generated" in page.locator("#outcome").text_content()
        assert page.locator("#model").text_content() == expected["model"] == f'{MARKUP} \\ "'
        assert (page.locator("#planted").count(), page.locator("img").count(), page.title()) == (0, 1, "Baton")


def test_the_policy_lets_no_string_become_markup(browser, cluster):
    with browser.new_page() as page:
        page.goto(str(cluster.http.base_url))
        with pytest.raises(playwright.Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_a_narrow_dark_window_needs_no_sideways_scrolling_and_shows_a_refusal(browser, cluster):
    with opened(browser, cluster, viewport={"width": 340, "height": 640}, color_scheme="dark") as page:
        expect(page.locator(".worker")).to_have_count(2)
        send(page, "x" * 2000, 4)
        expect(page.locator("#outcome")).to_contain_text("context length")
        send(page, "x" * 200, 4)
        expect(page.locator("#timeline")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 23)"


def test_percentiles_and_rates_are_of_what_happened_between_two_readings(browser, cluster):
    def text(slow, fast, tokens):
        buckets = {"1.0": fast, "3.0": fast + slow, "+Inf": fast + slow}
        lines = [f'baton:t_bucket{{le="{le}",worker="a}} \\""}} {count}' for le, count in buckets.items()]
        return "\n".join(lines + [f'baton:n_total{{worker="{name}"}} {count}' for name, count in tokens.items()])

    script = """async ([before, after]) => {
        const { Reading } = await import("/assets/metrics.js");
        const [then, now] = [new Reading(before, 10), new Reading(after, 12)];
        return [now.quantile("t", 0.25, then), now.quantile("t", 0.75, then), now.rate("n_total", then)];
    }"""
    readings = text(100, 0, {"steady": 10, "restarted": 500}), text(104, 4, {"steady": 30, "restarted": 6, "back": 900})
    with opened(browser, cluster) as page:
        assert page.evaluate(script, list(readings)) == [0.5, 2, (20 + 6) / 2]


def test_the_page_asks_for_the_key_and_says_when_the_router_is_gone(browser, tiny):
    with ExitStack() as running:
        cluster = running.enter_context(in_process(tiny, context=0, access=[AccessConfig(api_key="open-sesame")]))
        assert cluster.http.get("/metrics").status_code == 401
        with opened(browser, cluster) as page:
            for key, trouble in ("wrong", "The router refused that key."), (" open-sesame ", ""):
                page.get_by_label("This cluster needs its API key").fill(key)
                page.get_by_role("button", name="Connect").click()
                expect(page.locator("#trouble")).to_have_text(trouble)
            page.reload()
            send(page, "the quick brown fox", 4)
            expect(page.locator("#timeline b")).to_have_text(["queue", "prefill", "decode"])
            running.close()
            expect(page.locator("#state")).to_have_text("unreachable")
