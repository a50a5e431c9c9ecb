"""Pages on other origins."""

import shutil
import socket

import pytest
from playwright.async_api import async_playwright
from starlette.responses import HTMLResponse

from sdcp import SdcpError, Settings
from sdcp.api.http.server import HttpServer
from sdcp.config.settings import ApiSettings
from tests.api.serving import serve

LISTED = "https://app.example"
BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
SENT = "x-stainless-os, anthropic-version, x-api-key, authorization, last-event-id, content-type"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": SENT}


def shared(response):
    prefix = "access-control-"
    return {k.removeprefix(prefix): v for k, v in response.headers.items() if k.startswith(prefix)}


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        ("HTTPS://App.Example:443/", LISTED),
        ("http://localhost:5173", "http://localhost:5173"),
        ("http://[0:0::1]:443", "http://[::1]:443"),
        ("chrome-extension://abc", "chrome-extension://abc"),
        ("*", "*"),
    ],
)
def test_an_origin_is_written_as_a_browser_does(given, canonical):
    assert Settings(api=ApiSettings(cors_origins=[given])).api.cors_origins == (canonical,)


@pytest.mark.parametrize(
    "given",
    [
        *("", "null", "app.example", "https://*.example", f"{LISTED}/page", f"{LISTED}?"),
        *(f"{LISTED}:70000", "https://me@app.example", "https://bücher.example", "http://[:]"),
    ],
)
def test_anything_else_is_refused(given):
    with pytest.raises(SdcpError, match=r"api\.cors_origins needs \* or an origin"):
        Settings(api=ApiSettings(cors_origins=[given]))


async def test_only_a_listed_origin_can_read_replies_streams_and_errors(toy):
    async with serve(toy, cors_origins=(f"{LISTED}/",), api_keys=("one",)) as api:

        async def calls(origin):
            keyed = {"origin": origin, "x-api-key": "one"}
            return [
                await api.http.options("/v1/messages", headers={"origin": origin, **PREFLIGHT}),
                await api.http.post("/v1/messages", json=BODY | {"stream": True}, headers=keyed),
                await api.http.post("/v1/chat/completions", json={}, headers=keyed),
                await api.http.post("/v1/messages", json=BODY, headers={"origin": origin}),
            ]

        preflight, *replies = await calls(LISTED)
        allowed = shared(preflight)
        assert (allowed["allow-origin"], allowed["allow-headers"]) == (LISTED, SENT)
        assert [each.status_code for each in (preflight, *replies)] == [200, 200, 400, 401]
        exposed = "x-request-id, request-id, retry-after"
        for reply in replies:
            assert shared(reply) == {"allow-origin": LISTED, "expose-headers": exposed}
        for other in ("http://app.example", f"{LISTED}.example", f"{LISTED}:8443", "null"):
            assert not any(map(shared, await calls(other)))


async def test_a_port_without_keys_keeps_its_guards(toy):
    async with serve(toy, cors_origins=(LISTED,)) as api:
        for headers, status in [
            ({}, 200),
            ({"host": "app.example"}, 403),
            ({"content-type": "text/plain"}, 415),
        ]:
            reply = await api.http.post(
                "/v1/messages", json=BODY, headers={"origin": LISTED} | headers
            )
            assert (reply.status_code, shared(reply)["allow-origin"]) == (status, LISTED)


async def test_any_origin_needs_keys(toy):
    async with serve(toy, cors_origins=("*",), api_keys=("one",)) as api:
        reply = await api.http.get("/v1/models", headers={"origin": LISTED})
        assert (reply.status_code, shared(reply)["allow-origin"]) == (401, "*")
    with pytest.raises(SdcpError, match=r"api\.cors_origins has \*.*set api\.keys"):
        async with serve(toy, cors_origins=("*",)):
            pass


CALL = """async ([url, key, body]) => {
    const headers = {"content-type": "application/json", "x-api-key": key, "x-stainless-os": "a"};
    try {
        const reply = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
        return [reply.status, reply.headers.get("request-id").slice(0, 4), await reply.text()];
    } catch (error) {
        return error.name;
    }
}"""


@pytest.mark.full
async def test_a_browser_lets_only_a_listed_page_call(toy):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium on the PATH"
    listen = socket.create_server(("127.0.0.1", 0))
    port, site = listen.getsockname()[1], HttpServer(HTMLResponse("<p>"), listen, None)
    await site.start()
    options = {"cors_origins": (f"http://127.0.0.1:{port}",), "api_keys": ("one",)}
    try:
        async with serve(toy, **options) as api, async_playwright() as playwright:
            page = await (await playwright.chromium.launch(executable_path=chromium)).new_page()
            url, body = f"{api.server.url}/v1/messages", BODY | {"stream": True}
            await page.goto(f"http://127.0.0.1:{port}")
            status, prefix, events = await page.evaluate(CALL, [url, "one", body])
            assert (status, prefix) == (200, "msg_") and "event: message_stop" in events
            assert (await page.evaluate(CALL, [url, "two", body]))[:2] == [401, "req_"]
            await page.goto(f"http://localhost:{port}")
            assert await page.evaluate(CALL, [url, "one", body]) == "TypeError"
    finally:
        await site.close()
