"""The dashboard in headless Chromium, against a real cluster."""

import asyncio
import json
import re
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.api.openai.test_reasoning import ANSWER, BOTH_WAYS, THOUGHT, thinking
from tests.api.serving import cluster_of, likeness, serve
from tests.support.tiny_models import EOS, tiny_model

pytestmark = [pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]

MARKUP = "<img src=x onerror=alert(1)>"
ORIGINS = ("accepted", "correction", "self_decoded")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = tiny_model(folder / f"target{MARKUP}", context=32_768)
    async with cluster_of(target, likeness(target, folder / f"draft{MARKUP}")) as cluster:
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    expect.set_options(timeout=20_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium)


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """Fails the test if the page throws, breaks its policy or asks another origin for anything."""
    page = await browser.new_page()
    complaints, origins = [], set()
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda line: complaints.extend(re.findall(".*Security Policy.*", line.text)))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    await page.close()
    assert (complaints, len(origins)) == ([], 1)


async def amend_requests(page, **members):
    """Adds parameters that the form has no field for."""

    async def amend(route):
        await route.continue_(post_data=route.request.post_data_json | members)

    await page.route("**/v1/chat/completions", amend)


def requests_of(page):
    """A list that gains the body of each request to generate."""
    bodies = []
    page.on("request", lambda r: r.url.endswith("completions") and bodies.append(r.post_data_json))
    return bodies


async def script_reply(page, *choices):
    """Answers in the server's place, with an event for each choice."""
    events = [each if "error" in each else {"choices": [each]} for each in choices]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    await page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))


async def record_streams(page):
    await page.evaluate("""() => {
        const plain = fetch;
        window.fetch = async (path, options) => {
            const response = await plain(path, options);
            if (path.endsWith("completions")) window.stream = response.clone().text();
            return response;
        };
    }""")


async def streamed(page):
    """The tokens with text in the last recorded stream."""
    events = re.findall(r"^data: (\{.*)", await page.evaluate("window.stream"), re.MULTILINE)
    choices = [json.loads(event)["choices"][0] for event in events]
    return [t for each in choices for t in each.get("sdcp", {}).get("tokens", ()) if t["text"]]


async def ended(page, turns):
    await expect(page.locator(".reply[aria-busy=false]")).to_have_count(turns)


async def coloured(page, part):
    """The text and origin of each token in a part of the last reply."""
    spans = page.locator(f".reply:last-child .{part} span")
    pairs = await spans.evaluate_all("all => all.map(s => [s.textContent, s.className])")
    return [tuple(pair) for pair in pairs]


async def generate(page, max_tokens, text="Hi"):
    await page.fill("#prompt", text)
    await page.fill("#max-tokens", str(max_tokens))
    await page.click("#send")


async def test_the_playground_colours_tokens_and_the_plots_move(cluster, page):
    async with serve(cluster) as api:
        response = await page.goto(api.server.url)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        await expect(page.locator("#instances td:first-child")).to_have_text(
            ["verifier", "drafter"]
        )
        await expect(page.locator("#instances .detail")).to_contain_text(
            ["builtin · cpu · fused-cpu stored/", "builtin · cpu · fused-cpu "]
        )
        await amend_requests(page, ignore_eos=True)
        await record_streams(page)
        await generate(page, 50)
        await expect(page.locator("#tokens")).to_have_text("50")
        await ended(page, 1)
        await expect(page.locator("#run-summary")).to_have_text(re.compile("^50 tokens.* a round$"))
        await expect(page.locator(".reply .note")).to_contain_text("Max tokens")
        shown = await coloured(page, "answer")
        assert shown == [(each["text"], each["origin"]) for each in await streamed(page)]
        assert {"accepted", "correction"} <= {origin for _, origin in shown}
        expected = await api.whole([257, *b"user\nHi", EOS, 257, *b"assistant\n"], max_tokens=50)
        assert await page.text_content(".answer") == expected.text
        await expect(page.locator("#acceptance .line").first).to_be_attached()
        await expect(page.locator("#rate-now")).to_have_text(re.compile(r"^[1-9]"))

        await page.select_option("#drafter", "none")
        await generate(page, 7)
        await ended(page, 2)
        assert {origin for _, origin in await coloured(page, "answer")} == {"self_decoded"}
        colour = "span => getComputedStyle(span).backgroundColor"
        assert len({await page.locator(f"footer .{o}").evaluate(colour) for o in ORIGINS}) == 3


async def test_names_incidents_and_output_stay_text(cluster, page, monkeypatch):
    monkeypatch.setattr(cluster.model.tokenizer, "token_bytes", lambda *_: MARKUP.encode())
    cluster.router.incidents.note("failover", None, MARKUP)
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await generate(page, 3, MARKUP)
        for place in (".question", ".answer", "#served", "#instances", "#incidents", "#drafter"):
            await expect(page.locator(place)).to_contain_text(MARKUP)
        await expect(page.locator("#failovers")).to_have_text("1")
        await expect(page.locator("#rate .mark")).to_have_count(1)
        await expect(page.locator("img")).to_have_count(1)  # the logo


async def test_it_shows_nothing_without_the_key(cluster, page):
    async with serve(cluster, api_keys=("sesame",)) as api:
        await page.goto(api.server.url)
        await page.fill("#key", "barley")
        await page.keyboard.press("Enter")
        await expect(page.locator("#login-error")).to_have_text("the API key is wrong")
        assert "target" not in await page.text_content("body")
        await page.fill("#key", "sesame")
        await page.keyboard.press("Enter")
        await generate(page, 1)
        await ended(page, 1)
        await page.reload()
        await expect(page.locator("#state")).to_have_text("ready")
    await expect(page.locator("#state")).to_have_text("unreachable")


async def test_a_running_request_can_be_retuned_and_stopped(cluster, page):
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await amend_requests(page, ignore_eos=True)
        sent = requests_of(page)
        for rule, temperature, status in (("1", "1", 400), ("192", "0", 200)):
            await page.select_option("#rule", rule)
            await page.fill("#temperature", "0" if rule == "1" else "1")
            await generate(page, 30_000)
            await expect(page.locator("[aria-busy=true] span").first).to_be_attached()
            async with page.expect_response("**/sampling") as change:
                await page.fill("#temperature", temperature)
            assert (await change.value).status == status
            await expect(page.locator("#run-error")).to_be_visible(visible=status == 400)
            await page.click("#stop")
            await api.idle()
        assert (await api.metrics())("sdcp_choices_total", outcome="cancelled") == 2
        await expect(page.locator(".reply .note")).to_have_text(["Stopped."] * 2)
        partial = await page.locator(".answer").first.text_content()
        assert partial and sent[1]["messages"][1] == {"role": "assistant", "content": partial}


@BOTH_WAYS
async def test_thinking_is_shown_apart_and_sent_back(page, tmp_path, template):
    async with thinking(tmp_path, template) as api:
        await page.goto(api.server.url)
        await record_streams(page)
        sent = requests_of(page)
        await page.get_by_text("System prompt").press("Enter")
        await page.get_by_role("textbox", name="System prompt").fill("Be brief.")
        await generate(page, 400)
        await ended(page, 1)
        reply = page.get_by_role("log", name="Conversation").get_by_role("article", name="Model")
        assert await reply.text_content() == f"Thinking{THOUGHT}{ANSWER}"
        written = [(c, each["origin"]) for each in await streamed(page) for c in each["text"]]
        for part, text in (("thinking", THOUGHT), ("answer", ANSWER)):
            start = "".join(c for c, _ in written).index(text)
            shown = [(c, origin) for piece, origin in await coloured(page, part) for c in piece]
            assert shown == written[start : start + len(text)]
        await expect(page.locator(".thinking")).to_be_visible()
        await reply.get_by_text("Thinking").press("Enter")
        await expect(page.locator(".thinking")).to_be_hidden()

        await generate(page, 400, "And tomorrow?")
        await ended(page, 2)
        system = {"role": "system", "content": "Be brief."}
        assert sent[1]["messages"] == [
            system,
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT},
            {"role": "user", "content": "And tomorrow?"},
        ]
        await page.get_by_role("button", name="New chat").click()
        await generate(page, 1, "Anew")
        await expect(page.get_by_role("article", name="You")).to_have_text(["Anew"])
        await ended(page, 1)
        assert sent[2]["messages"] == [system, {"role": "user", "content": "Anew"}]


def event(*tokens, finish=None, **delta):
    """Each token is its text and its origin."""
    listed = [{"id": 1, "text": text, "origin": origin} for text, origin in tokens]
    return {"delta": delta, "finish_reason": finish, "sdcp": {"tokens": listed}}


async def test_colours_follow_the_text_however_events_cut_it(cluster, page):
    a, c, s = ORIGINS
    cases = [
        # The markers have the letters of the text, and the last event has text.
        (
            [
                event(("<think>", c), ("think", a), ("\n", s), reasoning="think"),
                event(("t</t", c), reasoning="\nt"),
                event(("hink>\n", a), ("k", s), content="k", finish="stop"),
            ],
            [("think", a), ("\n", s), ("t", c)],
            [("k", s)],
        ),
        # One event has both parts, which are the same, and the last has only the finish reason.
        (
            [
                event(
                    ("<think>é😀", a), ("</think>é", c), ("😀", s), reasoning="é😀", content="é😀"
                ),
                {"delta": {}, "finish_reason": "stop", "sdcp": {"rounds": 1}},
            ],
            [("é😀", a)],
            [("é", c), ("😀", s)],
        ),
        # The server adds a line break that no token has, so that event's text has no colour.
        (
            [
                event(("analysis", c), ("a", a), reasoning="a"),
                event(("analysis", c), ("b", c), reasoning="\nb"),
                event(("a", s), reasoning="a"),
                event(("final", c), (MARKUP, a), content=MARKUP, finish="stop"),
            ],
            [("a", a), ("a", s)],
            [(MARKUP, a)],
        ),
    ]
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        for turns, (events, thought, answer) in enumerate(cases, 1):
            await script_reply(page, *events)
            await generate(page, 9)
            await ended(page, turns)
            assert await coloured(page, "thinking") == thought
            assert await coloured(page, "answer") == answer
        assert await page.locator(".thinking").last.text_content() == "a\nba"


async def test_a_refusal_or_a_failure_loses_nothing(cluster, page):
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        sent = requests_of(page)
        await generate(page, 3)
        await ended(page, 1)
        await generate(page, 3, long := "x " * 20_000)
        await expect(page.locator("#run-error")).to_contain_text("context")
        assert await page.input_value("#prompt") == long
        await expect(page.locator(".question")).to_have_text(["Hi"])

        held = asyncio.Queue()
        await page.route("**/v1/chat/completions", held.put)
        await generate(page, 3, "Sent")
        route = await held.get()
        await page.fill("#prompt", "Typed since")
        await route.fulfill(status=429, json={"error": {"message": "too many"}})
        await expect(page.locator("#run-error")).to_have_text("too many")
        await expect(page.locator("#prompt")).to_have_value("Sent\nTyped since")
        assert sent[2]["messages"][:-1] == sent[1]["messages"][:-1] != []

        await script_reply(page, event(reasoning="Hm"), {"error": {"message": "it failed"}})
        await generate(page, 3)
        await expect(page.locator("#run-error")).to_have_text("it failed")
        await expect(page.locator(".reply").last).to_have_text("ThinkingHmInterrupted.")


async def test_enter_sends_unless_it_breaks_a_line_or_ends_a_composition(cluster, page):
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        sent = requests_of(page)
        await page.fill("#max-tokens", "2")
        message = page.get_by_role("textbox", name="Message")
        await message.fill("a")
        await message.press("Shift+Enter")
        for composing in ({"isComposing": True}, {"keyCode": 229}):
            await message.dispatch_event("keydown", {"key": "Enter", **composing})
        await message.press("b")
        await message.press("Enter")
        await ended(page, 1)
        await message.press("Enter")  # with nothing to send
        await expect(message).to_be_focused()
        await expect(message).to_have_value("")
        assert [body["messages"] for body in sent] == [[{"role": "user", "content": "a\nb"}]]


async def test_on_a_phone_the_view_follows_unless_the_reader_scrolls_up(cluster, page):
    await page.set_viewport_size({"width": 320, "height": 640})
    view = page.locator("#output")
    below = "view => view.scrollHeight - view.scrollTop - view.clientHeight"

    async def grow():
        height = await view.evaluate("view => view.scrollHeight")
        while await view.evaluate("view => view.scrollHeight") < height + 20:
            await expect(page.locator("#stop")).to_be_visible()

    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await amend_requests(page, ignore_eos=True)
        await generate(page, 30_000, "w" * 600)
        await grow()
        assert await view.evaluate(below) < 2
        top = await view.evaluate("view => view.scrollTop -= 10")
        await grow()
        assert await view.evaluate("view => view.scrollTop") == top > 0
        await view.evaluate("view => view.scrollTop = view.scrollHeight")
        await grow()
        assert await view.evaluate(below) < 2
        assert await page.evaluate("document.documentElement.scrollWidth") == 320

        await page.click("#new-chat")
        await api.idle()
        await expect(page.locator("#send")).to_be_visible()
        assert (await view.text_content(), await page.input_value("#prompt")) == ("", "")


async def test_a_model_without_a_template_continues_each_message(cluster, page, monkeypatch):
    monkeypatch.setattr(type(cluster.model.tokenizer), "has_chat_template", False, raising=False)
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await expect(page.locator("#no-template")).to_be_visible()
        await expect(page.get_by_text("System prompt")).to_be_hidden()
        for turns, text in enumerate(("Once", "Twice"), 1):
            await generate(page, 9, text)
            await ended(page, turns)
            expected = await api.whole(text, max_tokens=9, ignore_eos=False)
            assert await page.locator(".answer").last.text_content() == expected.text != ""
