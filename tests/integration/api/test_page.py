"""The live page, in Chromium."""

import os
import re
import shutil
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from baton.config import AccessConfig
from baton.engine.cpu.runner import CpuRunner
from baton.router.http import sending
from baton.transport.members import View
from tests.support.chats import chatting, save_chat_model
from tests.support.clusters import in_process, run, served
from tests.support.vision import draw_picture, save_vision_model

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

LAPTOP = {"width": 1280, "height": 640}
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
        const then = new Reading(before, 10).follow();
        const now = new Reading(after, 12).follow(then);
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
            expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
            page.reload()
            send(page, "the quick brown fox", 4)
            expect(page.locator("#timeline b")).to_have_text(["queue", "prefill", "decode"])
            running.close()
            expect(page.locator("#state")).to_have_text("unreachable")
            expect(page.locator(".worker .state")).to_have_text("unknown")


def test_a_chat_model_is_asked_as_a_chat_and_the_page_says_why_the_reply_ended(browser, tmp_path):
    folder = save_chat_model(tmp_path, "qwen", ["<think>", "Hm.", "</think>", "\n\nParis."])
    with chatting(folder, context=0) as cluster, opened(browser, cluster, viewport=LAPTOP) as page:
        send(page, "What is the capital of France?", 9)
        expect(page.locator("#outcome")).to_contain_text("the model ended its reply")
        assert [page.locator(each).text_content() for each in ("#thoughts", "#reply")] == ["Hm.", "Paris."]
        for shown in ("#outcome", "#timeline"):
            expect(page.locator(shown)).to_be_in_viewport(ratio=1)
        send(page, "And of Spain?", 2)
        expect(page.locator("#outcome")).to_contain_text("cut off at the token limit")


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("counter"), "plain", [f"line {number}\n" for number in range(28)])
    with chatting(folder, context=0) as cluster:
        yield cluster


@pytest.fixture
def steps(counter, monkeypatch):
    """The model takes one step for each release."""
    steps = threading.Semaphore(0)
    forward = CpuRunner.forward
    monkeypatch.setattr(CpuRunner, "forward", lambda *given: steps.acquire() and forward(*given))
    yield steps
    steps.release(100)
    counter.assert_idle()


def test_a_stream_can_be_scrolled_up_and_a_double_click_on_stop_keeps_it(browser, counter, steps):
    with opened(browser, counter) as page:
        where = page.locator("#stop").bounding_box()
        send(page, "count", 99)
        steps.release(20)
        expect(page.locator("#reply")).to_contain_text("line 19")
        assert page.evaluate("answer.scrollTop") > 0
        page.evaluate("answer.scrollTop = 0")
        steps.release(1)
        expect(page.locator("#reply")).to_contain_text("line 20")
        assert (page.evaluate("answer.scrollTop"), page.locator("#stop").bounding_box()) == (0, where)
        page.locator("#stop").dblclick()
        expect(page.locator("#outcome")).to_have_text(re.compile("21 generated in .* first token after .* stopped"))
        expect(page.locator("#reply")).to_contain_text("line 20")


def test_the_focus_moves_between_send_and_stop(browser, counter, steps):
    with opened(browser, counter) as page:
        page.locator("#send").focus()
        page.keyboard.down("Enter")
        expect(page.locator("#stop")).to_be_focused()
        page.keyboard.down("Enter")  # the key is still held, and repeats
        page.keyboard.up("Enter")
        steps.release(1)
        expect(page.locator("#reply")).to_contain_text("line 0")
        page.keyboard.press("Enter")
        expect(page.locator("#outcome")).to_contain_text("stopped by you")
        expect(page.locator("#send")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("#stop")).to_be_focused()
        page.locator("#prompt").focus()
        steps.release(100)
        expect(page.locator("#send")).to_be_enabled()
        expect(page.locator("#prompt")).to_be_focused()


def test_a_reply_that_a_lost_router_cut_off_stays_marked(browser, counter, steps, monkeypatch):
    def lose_the_connection(*_, **__):
        raise ConnectionResetError  # uvicorn then closes the connection in the middle of the body

    with opened(browser, counter) as page:
        send(page, "count", 99)
        steps.release(2)
        expect(page.locator("#reply")).to_contain_text("line 1")
        with monkeypatch.context() as patch:
            patch.setattr(sending, "as_text_delta", lose_the_connection)
            steps.release(1)
            expect(page.locator("#outcome")).to_have_text("The router is back.")
        expect(page.locator("#cut-off")).to_be_visible()
        expect(page.locator("#reply")).to_contain_text("line 1")
        steps.release(100)
        send(page, "count", 2)
        expect(page.locator("#outcome")).to_contain_text("token limit")
        expect(page.locator("#cut-off")).to_be_hidden()


def test_an_error_clears_when_the_cluster_serves_again_unless_the_prompt_caused_it(browser, counter):
    async def follow(state):
        counter.router.follow(replace(counter.router.view, state=state))

    def await_two_polls():
        for _ in range(2):
            with page.expect_response("**/health"):
                pass

    with opened(browser, counter) as page:
        outcome = page.locator("#outcome")
        run(follow("asleep"))
        try:
            send(page, "count", 2)
            expect(outcome).to_have_text("the cluster is asleep")
            await_two_polls()
            expect(outcome).to_have_class("trouble")
        finally:
            run(follow("serving"))
        expect(outcome).to_have_class("quiet")
        expect(page.locator("#cut-off")).to_be_hidden()
        send(page, "x" * 5000, 2)
        expect(outcome).to_contain_text("context length")
        await_two_polls()
        expect(outcome).to_have_class("trouble")


def test_the_page_follows_a_worker_that_dies_and_a_router_that_comes_back(browser, tiny):
    with in_process(tiny, context=0) as cluster, opened(browser, cluster) as page:
        expect(page.locator(".worker .state")).to_have_text("ready")
        page.locator(".worker p").first.select_text()
        with page.expect_response("**/metrics"), page.expect_response("**/cluster_info"):
            pass
        page.route("**/*", lambda route: route.abort())
        page.evaluate("ask.requestSubmit()")
        expect(page.locator("#outcome")).to_have_text("The router does not answer.")
        page.unroute("**/*")
        expect(page.locator("#outcome")).to_have_text("The router is back.")
        assert f"pid {os.getpid()}" in page.evaluate("String(getSelection())")

        async def lose_the_worker():
            cluster.router.follow(View((replace(cluster.router.view.members[0], pid=0, address="", restarts=1),)))

        run(lose_the_worker())
        expect(page.locator("#state")).to_have_text("not serving")
        expect(page.locator("#trouble")).to_contain_text("no generation worker is ready")
        expect(page.locator(".worker .state")).to_have_text("restarting")


def test_the_page_names_a_frozen_worker_and_does_not_blame_the_router(browser, cluster, monkeypatch):
    describe = cluster.router.describe

    async def with_a_frozen_worker():
        info = await describe()
        info["workers"][1] |= {"state": "unreachable", "running": None, "blocks_in_use": None}
        return info

    with opened(browser, cluster) as page:
        with monkeypatch.context() as patch:
            patch.setattr(cluster.router, "describe", with_a_frozen_worker)
            expect(page.locator("#trouble")).to_have_text("The worker generation-1 does not answer.")
            expect(page.locator(".worker .state")).to_have_text(["ready", "unreachable"])
            expect(page.locator("#state")).to_have_text("serving")
        expect(page.locator("#trouble")).to_be_hidden()


def test_a_restarted_workers_counter_counts_at_once(browser, cluster):
    def text(restarts, value):
        sample = f'baton:n_total{{worker="a"}} {value}' if value else ""
        return f'baton:worker_restarts_total{{worker="a"}} {restarts}\n{sample}'

    script = """async (texts) => {
        const { Reading } = await import("/assets/metrics.js");
        const readings = [];
        for (const text of texts) readings.push(new Reading(text, 0).follow(readings.at(-1)));
        return readings.at(-1).growth("n_total", readings[1]);
    }"""
    with opened(browser, cluster) as page:
        assert page.evaluate(script, [text(0, 50), text(1, None), text(1, 70)]) == 70
        assert page.evaluate(script, [text(0, 50), text(0, None), text(0, 70)]) == 20  # it was only silent


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_badges_have_the_contrast_that_wcag_asks_for(browser, cluster, scheme):
    def luminance(color):
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in color]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    def channels(css):
        return [int(each) / 255 for each in re.findall(r"\d+", css)]

    with opened(browser, cluster, color_scheme=scheme) as page:
        behind = channels(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for tone in ("good", "bad", "queue", "context", "generation", "transfer"):
            text = channels(page.evaluate(f"state.dataset.tone = '{tone}'; getComputedStyle(state).color"))
            badge = [0.13 * ours + 0.87 * theirs for ours, theirs in zip(text, behind, strict=True)]
            darker, lighter = sorted([luminance(text), luminance(badge)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, tone


@pytest.mark.acceptance
def test_a_question_typed_into_the_page_of_the_default_model_gets_its_answer(browser):
    with served() as cluster, opened(browser, cluster) as page:
        page.get_by_label("Prompt", exact=True).fill("What is the capital of France?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#reply")).to_contain_text("Paris")


def bring(page, how, path):
    """Paste a picture through the browser's real clipboard, or drop its file on the page."""
    script = """async ([how, name, bytes]) => {
        const file = new File([new Uint8Array(bytes)], name, { type: "image/png" });
        if (how === "paste") return navigator.clipboard.write([new ClipboardItem({ "image/png": file })]);
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(file);
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.get_by_label("Prompt", exact=True).focus()
    page.evaluate(script, [how, path.name, list(path.read_bytes())])
    if how == "paste":
        page.keyboard.press("Control+V")


def upload(page, *paths):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files(paths)


def answer_to(page, prompt):
    send(page, prompt, 10)
    expect(page.locator("#timeline")).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return page.locator("#reply").text_content()


def test_pictures_are_pasted_uploaded_dropped_and_removed_and_the_model_sees_those_on_show(browser, tmp_path):
    first, second, broken = (tmp_path / name for name in ("first.png", "second.png", "broken.png"))
    draw_picture(1).save(first)
    draw_picture(2).save(second)
    broken.write_text("no picture")
    with (
        chatting(save_vision_model(tmp_path / "model", "smolvlm")) as seeing,
        opened(browser, seeing, permissions=["clipboard-write"]) as page,
    ):
        asked = [{"role": "user", "content": [*paths, "the"]} for paths in ([first], [first, second], [second], [])]
        expected = [seeing.client.chat([each], max_tokens=10, temperature=0).outputs[0].text for each in asked]
        assert len(set(expected)) == 4
        thumbnails = page.locator("#images canvas")
        expect(page.get_by_role("button", name="Add image")).to_be_visible()

        bring(page, "paste", first)
        expect(thumbnails).to_have_count(1)
        assert answer_to(page, "the") == expected[0]
        upload(page, broken, second)
        expect(thumbnails).to_have_count(2)
        expect(page.locator("#image-trouble")).to_contain_text("broken.png cannot be read")
        assert answer_to(page, "the") == expected[1]
        for _ in range(2):
            page.get_by_role("button", name="Remove").first.click()
        assert answer_to(page, "the") == expected[3]
        bring(page, "drop", second)
        expect(thumbnails).to_have_count(1)
        assert answer_to(page, "the") == expected[2]


def test_a_model_of_text_is_offered_no_pictures(browser, cluster, tmp_path):
    draw_picture(1).save(tmp_path / "a.png")
    with opened(browser, cluster) as page:
        expect(page.locator("#state")).to_have_text("serving")
        bring(page, "drop", tmp_path / "a.png")
        answer_to(page, "the")  # the page sends a prompt only after it has read all files
        expect(page.locator("#images canvas")).to_have_count(0)
        expect(page.locator("#add-image")).to_be_hidden()
