"""The dashboard in headless Chromium, against a real cluster."""

import re
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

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


async def generate(page, max_tokens):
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
        await page.fill("#prompt", "Hi")
        await generate(page, 50)
        await expect(page.locator("#tokens")).to_have_text("50")
        await expect(page.locator("#output span")).to_have_count(50)
        counters = (await api.http.get("/sdcp/status")).json()["counters"]
        for origin in ORIGINS:
            await expect(page.locator(f"#output .{origin}")).to_have_count(counters[origin])
        assert counters["accepted"] and counters["correction"]
        expected = await api.whole([257, *b"user\nHi", EOS, 257, *b"assistant\n"], max_tokens=50)
        assert await page.text_content("#output") == expected.text
        await expect(page.locator("#acceptance .line").first).to_be_attached()
        await expect(page.locator("#rate-now")).to_have_text(re.compile(r"^[1-9]"))

        await page.select_option("#drafter", "none")
        await generate(page, 7)
        await expect(page.locator("#output .self_decoded")).to_have_count(7)
        colour = "span => getComputedStyle(span).backgroundColor"
        assert len({await page.locator(f"footer .{o}").evaluate(colour) for o in ORIGINS}) == 3


async def test_names_incidents_and_output_stay_text(cluster, page, monkeypatch):
    monkeypatch.setattr(cluster.model.tokenizer, "token_bytes", lambda *_: MARKUP.encode())
    cluster.router.incidents.note("failover", None, MARKUP)
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await page.fill("#prompt", MARKUP)
        await generate(page, 3)
        for place in ("#output", "#served", "#instances", "#incidents", "#drafter"):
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
        await expect(page.locator("#output span")).to_have_count(1)
        await page.reload()
        await expect(page.locator("#state")).to_have_text("ready")
    await expect(page.locator("#state")).to_have_text("unreachable")


async def test_a_running_request_can_be_retuned_and_stopped(cluster, page):
    async with serve(cluster) as api:
        await page.goto(api.server.url)
        await amend_requests(page, ignore_eos=True)
        for rule, temperature, status in (("1", "1", 400), ("192", "0", 200)):
            await page.select_option("#rule", rule)
            await page.fill("#temperature", "0" if rule == "1" else "1")
            await generate(page, 30_000)
            await expect(page.locator("#output span").first).to_be_attached()
            async with page.expect_response("**/sampling") as change:
                await page.fill("#temperature", temperature)
            assert (await change.value).status == status
            await expect(page.locator("#run-error")).to_be_visible(visible=status == 400)
            await page.click("#stop")
            await api.idle()
        assert (await api.metrics())("sdcp_choices_total", outcome="cancelled") == 2
