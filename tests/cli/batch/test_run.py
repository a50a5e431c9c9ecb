import json
import signal

import httpx
import psutil
import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.commands import Terminal, free_ports, until
from tests.support.scripted_api import MODEL, ScriptedApi, refusal
from tests.support.slow_engine import SLOW

pytestmark = pytest.mark.full
BATCH = ["batch", "in.jsonl", "-o", "out.jsonl"]


def save(shell, requests):
    entries = (
        {"custom_id": f"r{number}", "method": "POST", "url": url, "body": body}
        for number, (url, body) in enumerate(requests, 1)
    )
    (shell.folder / "in.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in entries))


def results(shell):
    path = shell.folder / "out.jsonl"
    return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def finish(process):
    out, errors = process.communicate()
    assert not out
    return process.returncode, errors.splitlines()


def test_every_route_in_this_process_and_then_a_mended_line(shell, target):
    messages, common = [{"role": "user", "content": "hi"}], {"temperature": 0, "model": "tiny"}
    requests = [
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 8, **common}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 16, **common}),
        ("/v1/messages", {"messages": messages, "max_tokens": 8, **common}),
        ("/v1/completions", {"prompt": "hi", "stream": True}),
        ("/v1/completions", {"prompt": "hi", "top_p": 7}),
    ]
    save(shell, requests)
    command = [*BATCH, target, "--served-name", "tiny", "--engine", SLOW]
    status, lines = finish(shell.start(*command))
    assert status == 3 and lines[-1].startswith("3 of 5 succeeded, 2 failed"), lines
    assert [line[:7] for line in lines if line.startswith("line")] == ["line 4:", "line 5:"]
    first = {entry["custom_id"]: entry for entry in results(shell)}
    assert first["r4"]["response"] is None and first["r4"]["error"]["line"] == 4
    assert first["r5"]["response"]["status_code"] == 400 and "top_p" in lines[-2]
    chat, _, message = (
        kind.model_validate(first[name]["response"]["body"])
        for name, kind in {"r1": ChatCompletion, "r2": Response, "r3": Message}.items()
    )
    assert chat.choices[0].message.content == message.content[0].text != ""

    slow = {"prompt": "hi", "max_tokens": 30, "ignore_eos": True}
    save(shell, [*requests[:3], ("/v1/completions", {"prompt": "hi"}), ("/v1/completions", slow)])
    (shell.brakes / "slow").touch()
    process = shell.start(*command, "--concurrency", 1, "--draft", "none")
    until(lambda: any(e["custom_id"] == "r4" and not e["error"] for e in results(shell)), "line 4")
    statuses = []
    for each in psutil.Process(process.pid).net_connections():
        if each.status == psutil.CONN_LISTEN:
            assert each.laddr.ip == "127.0.0.1"
            try:
                url = f"http://127.0.0.1:{each.laddr.port}/v1/models"
                statuses.append(httpx.get(url, trust_env=False, verify=False).status_code)
            except httpx.TransportError:  # a role's port, which takes only TLS
                pass
    assert statuses == [401]
    status, lines = finish(process)
    assert status == 0 and lines[-1].startswith("5 of 5 succeeded (3 in earlier runs), 0 failed")
    *kept, fourth, _ = results(shell)
    assert all(entry == first[entry["custom_id"]] for entry in kept) and len(kept) == 3
    assert Completion.model_validate(fourth["response"]["body"]).model == "tiny"

    assert finish(shell.start(*command)) == (0, ["5 of 5 succeeded (5 in earlier runs), 0 failed"])
    assert not shell.leftovers()


def test_it_carries_on_after_ctrl_c_sigkill_and_a_server_that_went_away(shell):
    save(shell, [("/v1/completions", {"prompt": number}) for number in range(40)])
    allowed = 10

    def answer(body):
        if body["prompt"] >= allowed:
            return refusal(503, "not_ready", "no verifier")
        return 200, {"model": MODEL, "text": body["prompt"]}, {}

    with ScriptedApi(answer) as api:
        command = [*BATCH, "--url", api.url, "--concurrency", 4]
        with Terminal(shell, *command) as terminal:
            terminal.expect("10/40")
            assert "another sdcp batch" in shell.refusal(*command)
            terminal.type("\x03")
            terminal.expect("30 left")
            assert terminal.process.wait() == 130
        allowed = 20
        process = shell.start(*command)
        until(lambda: len(results(shell)) == 20, "more answers")
        process.send_signal(signal.SIGKILL)
        process.wait()
        allowed = 30
        status, lines = finish(shell.start(*command, "--patience", 1))
        assert status == 1 and "10 left" in lines[-2] and "served nothing for 1 s" in lines[-1]
        allowed, api.posts = 40, []
        shell.run(*command)
    assert sorted(body["prompt"] for _, body in api.posts) == list(range(30, 40))
    found = [(e["response"]["body"]["text"], e["custom_id"]) for e in results(shell)]
    assert sorted(found) == [(number, f"r{number + 1}") for number in range(40)]
    assert not shell.leftovers()


def test_a_run_that_cannot_begin_makes_no_output(shell):
    assert "cannot read in.jsonl" in shell.refusal(*BATCH, "./model")
    save(shell, [("/v1/completions", {})])
    assert "sdcp serve MODEL" in shell.refusal(*BATCH, "--port", *free_ports(1))
    assert not (shell.folder / "out.jsonl").exists()
