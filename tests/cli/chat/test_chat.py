import io
import json
import subprocess
import threading

import httpx
import pytest

from sdcp.cli.chat import run
from sdcp.cli.chat.conversation import Conversation
from sdcp.cli.endpoint import Endpoint
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer
from tests.support.commands import Terminal, free_ports
from tests.support.scripted_api import DROP, MODEL, ScriptedApi, event, refusal
from tests.support.tiny_models import reference_greedy

FAILURES = {
    "long": refusal(400, "context_length_exceeded", "the prompt is too long"),
    "drop": DROP,
    "fail": [event(content="half"), {"error": {"message": "the session failed"}}],
    "short": [event(content="half")],
}


def answer(body):
    said = body["messages"][-1]["content"]
    if said == "think":
        return [event(reasoning_content="hm\x1b[2J"), event(content="so"), event("stop")]
    if said == "escape":
        return [event(content="a\x1b"), event(content="]0;b\x07\x9b2J\r\n\tc"), event("length")]
    return FAILURES.get(said) or [event(content=said.upper()), event("stop")]


def contents(body):
    return [message["content"] for message in body["messages"]]


@pytest.fixture
def piped(monkeypatch, capfd):
    """Gives the exit status, stdout, stderr and the last request."""

    def chat(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        with ScriptedApi(answer) as api, httpx.Client(**Endpoint(api.url).client_options()) as http:
            status = run._converse(Conversation(http, "be brief", {}), MODEL)
        return status, *capfd.readouterr(), api.posts[-1][1]

    return chat


def test_piped_lines_are_turns_however_they_were_saved(piped):
    clean = piped('one\n"""\ntw\u2028o\n\nthree"""\n/usr/bin\n'.encode())
    assert clean[:3] == (0, "ONE\nTW\u2028O\n\nTHREE\n/USR/BIN\n", "")
    assert contents(clean[3])[:4] == ["be brief", "one", "ONE", "tw\u2028o\n\nthree"]
    assert piped('\ufeffone\r\n\r\n"""\r\ntw\u2028o\r\n\r\nthree"""\r\n/usr/bin'.encode()) == clean
    assert piped('one\r"""\rtw\u2028o\r\rthree"""\r/usr/bin\r'.encode()) == clean


def test_thinking_is_shown_apart_and_sent_back(piped):
    _, out, errors, body = piped(b"think\nmore\n")
    assert (out, errors) == ("so\nMORE\n", "Thinking: hm\ufffd[2J\n\n")
    thought = {"role": "assistant", "content": "so", "reasoning_content": "hm\x1b[2J"}
    assert body["messages"][2] == thought


def test_no_control_character_is_shown(piped):
    _, out, errors, _ = piped(b"escape\n")
    assert out == "a\ufffd]0;b\ufffd\ufffd2J\n\tc\n" and "cut short" in errors


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("long", "too long; /undo or /clear makes room"),
        ("drop", "the connection to the server failed"),
        ("fail", "the session failed"),
        ("short", "ended the answer early"),
    ],
)
def test_a_failed_turn_is_explained_and_loses_no_history(piped, said, cause):
    status, _, errors, body = piped(f"one\n{said}\ntwo\n".encode())
    assert status == 1 and cause in errors
    assert contents(body) == ["be brief", "one", "ONE", "two"]


def test_the_commands(piped):
    *_, errors, body = piped(b"a\n/clear\n/undo\nb\nc\n/undo\n/what\nd\n/bye\ne\n")
    assert contents(body) == ["be brief", "b", "B", "d"] and "/clear  forgets" in errors


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\xff\xfeh\0", "not UTF-8"), (b"a" * (2**20 + 1), "at most 1,048,576 bytes")],
    ids=["UTF-16", "long"],
)
def test_bad_input_is_named(piped, data, cause):
    with pytest.raises(SdcpError, match=cause):
        piped(data)


@pytest.mark.full
def test_on_a_terminal(shell):
    stopped = threading.Event()

    def endless():
        yield event(content="begun")
        stopped.wait()

    with (
        ScriptedApi(lambda body: endless() if contents(body)[-1] == "go" else answer(body)) as api,
        Terminal(shell, "chat", "--url", f"{api.url}/v1", "--min-p", 0.5, "--seed", 0) as terminal,
    ):
        terminal.expect(">>> ")
        terminal.type("hink\x01t\r")  # Ctrl-A goes to the start of the line
        assert "\x1b[2mThinking: hm\ufffd[2J\x1b[0m" in terminal.expect(">>> ")
        terminal.type("go\r")
        terminal.expect("begun")
        terminal.type("\x03")
        terminal.expect(">>> ")
        stopped.set()
        terminal.type("\x1b[200~pasted\rlines\x1b[201~\r")
        terminal.expect("LINES")
        terminal.expect(">>> ")
        terminal.type("\x04")
        assert terminal.process.wait() == 0
    body = api.posts[-1][1]
    assert contents(body) == ["think", "so", "go", "begun", "pasted\nlines"]
    del body["messages"]
    assert body == {"min_p": 0.5, "seed": 0, "model": MODEL, "stream": True}


@pytest.mark.full
def test_with_a_model_in_this_process(shell, target):
    flags = ["--temperature", 0, "--max-tokens", 12, "--system", "S"]
    process = shell.start("chat", target, *flags, stdin=subprocess.PIPE)
    out, errors = process.communicate("x" * 300 + "\nhi\n")
    assert process.returncode == 1 and "context" in errors and "as it was" in errors
    tokenizer = Tokenizer.load(target)
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "hi"}]
    tokens = reference_greedy(target, tokenizer.encode_chat(messages), 12)
    letters = [chr(token) for token in tokens if 32 < token < 127]
    assert [letter for letter in out if " " < letter < "\x7f"] == letters != [], json.dumps(out)
    assert not shell.leftovers()

    with Terminal(shell, "chat", target) as terminal:
        terminal.expect(">>> ")
        terminal.process.terminate()
        assert terminal.process.wait() == 143
    assert not shell.leftovers()


@pytest.mark.full
def test_a_chat_that_cannot_begin_says_what_to_do(shell):
    assert "sdcp serve MODEL" in shell.refusal("chat", "--port", *free_ports(1))
    assert "./absent: no such folder" in shell.refusal("chat", "./absent")
    with ScriptedApi(answer) as api:
        assert f"one of {MODEL}" in shell.refusal("chat", "--url", api.url, "--model", "other")
        assert "too long" in shell.refusal("chat", "--url", api.url, "-q", "long")
        assert shell.run("chat", "--url", api.url, "-q", "a\nb") == "A\nB\n"
