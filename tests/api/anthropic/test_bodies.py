"""What a body of the Messages API makes of a conversation, and what it refuses."""

import json
from pathlib import Path

import pytest

from sdcp import SdcpError
from sdcp.api.anthropic import errors, opaque
from sdcp.api.anthropic.note import MessageNote
from sdcp.api.anthropic.schema import MessagesBody
from sdcp.api.openai.schema import ChatBody
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.params import Fallback
from sdcp.frontend.request import Message, ToolCall
from sdcp.models import Tokenizer
from sdcp.router.request import NotReady
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, save_tokenizer

ONLY_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
)
DROPS_LATE = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
DEEP = json.loads('{"a":' * 101 + "1" + "}" * 101)


def turn(role, *content, **members):
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    return {"role": role, "content": blocks, **members}


HI = turn("user", "Hi")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("model"))
    usual = Tokenizer.load(folder)

    def read(template=None, **members):
        model = ServedModel(None, Tokenizer.load(folder, template) if template else usual)
        data = json.dumps({"max_tokens": 9, "messages": [HI], **members}).encode()
        return MessagesBody.parse(data).request(lambda _: model)

    return read


def test_turns_of_one_role_become_one_and_results_go_first(read):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "x"}
    failed = RESULT | {"content": [{"type": "text", "text": "No"}] * 2, "is_error": True}
    messages = [turn("system", "B"), HI, HI, turn("assistant", thought, "So")]
    messages += [turn("assistant", USE), turn("user", "Go on", failed), turn("user", RESULT)]
    [conversation] = read(system="x-anthropic-billing-header: cch=1;\nA", messages=messages).prompts
    assert conversation.messages == [
        Message("system", "A\nB"),
        Message("user", "Hi\nHi"),
        Message("assistant", "So", None, "Hm", [ToolCall("a", "f", "{}")]),
        Message("tool", "Error: No\nNo", tool_call_id="a"),
        Message("tool", "", tool_call_id="a"),
        Message("user", "Go on"),
    ]


@pytest.mark.parametrize("template", [ONLY_FIRST + CHAT_TEMPLATE, DROPS_LATE])
def test_a_late_system_message_that_a_template_would_not_show_joins_its_neighbour(read, template):
    note = turn("system", "Note")
    messages = [HI, note, HI, turn("assistant", USE), turn("user", RESULT | {"content": "R"}), note]
    messages += [turn("assistant", "So"), note, HI]
    [conversation] = read(template, messages=messages).prompts
    assert [message[:2] for message in conversation.messages] == [
        ("user", "Hi\nNote\nHi"),
        ("assistant", ""),
        ("tool", "R\nNote"),
        ("assistant", "So"),
        ("user", "Note\nHi"),
    ]


def test_a_system_message_can_be_cleared_and_can_set_the_effort(read):
    old = turn("system", "Old", clear_at="next_user_message", output_config={"effort": "low"})
    messages = [HI, old, HI, turn("system", "New", clear_at="next_user_message")]
    [conversation] = read(messages=messages, output_config={"effort": "max"}).prompts
    assert conversation.messages == [Message("user", "Hi\nHi"), Message("system", "New")]
    assert conversation.variables == {"enable_thinking": True, "reasoning_effort": "low"}


def test_the_defaults_are_those_of_a_chat_completion(read):
    body = {"messages": [HI], "max_tokens": 9, "reasoning_effort": "high"}
    chat = ChatBody.parse(json.dumps(body).encode()).request()
    ours = read(output_config={"effort": "high"}, max_tokens=9.0, speed="fast", temperature=None)
    assert ours[1:] == chat[1:] and ours.prompts[0][1:] == chat.prompts[0][1:]
    assert isinstance(ours.params.temperature, Fallback)
    [off] = read(thinking={"type": "disabled"}).prompts
    assert (off.variables, off.thinking_budget) == ({"enable_thinking": False}, None)


def test_a_tools_examples_are_described(read):
    [tool] = read(tools=[{"name": "f", "input_schema": {}, "input_examples": [{"a": "é"}]}]).tools
    assert tool.description == 'Example input: {"a": "é"}'


@pytest.mark.parametrize("arguments", ['{"a": "é"}', "{'a'", "[1]", "[" * 300 + "]" * 300])
def test_a_model_sees_the_arguments_that_it_wrote(arguments):
    assert opaque.tool_arguments(opaque.tool_input(arguments)) == arguments


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages List should have at least 1 item"),
        ({"messages": [turn("tool", "x")]}, "messages[0] has the role 'tool', which is not"),
        ({"messages": [{"content": "x"}]}, "messages[0] needs a role, one of: user, assistant"),
        ({"messages": [turn("user", "x", IMAGE)]}, "messages[0].content[1] has the type 'image'"),
        ({"system": [{"type": "document"}]}, "system[0] has the type 'document'"),
        (
            {"messages": [turn("user", RESULT | {"content": [IMAGE]})]},
            "messages[0].content[0].content[0] has the type 'image'",
        ),
        ({"messages": [turn("user", USE)]}, "messages[0].content[0] has the type 'tool_use'"),
        ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text is required"),
        ({"messages": [HI, turn("assistant", USE)]}, "messages must not end in a tool_use"),
        ({"messages": [turn("assistant", "")]}, "messages must have some content"),
        (
            {"messages": [turn("assistant", USE | {"input": DEEP}), HI]},
            "messages[0].content[0].input may be nested at most 100 deep",
        ),
        (
            {
                "messages": [
                    turn("assistant", {"type": "thinking", "thinking": "", "signature": "sdcp1.!"})
                ]
            },
            "messages[0].content[0].signature has been changed",
        ),
        ({"messages": [turn("user", *"x" * 1025)]}, "messages[0].content List should have at most"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]},
            "tools[0] has the type 'web_search_20250305', which is not supported",
        ),
        ({"tools": [{"name": "f", "input_schema": DEEP}]}, "tools may be nested at most 100 deep"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be given"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens is required"),
        ({"output_format": {"type": "json_schema"}}, "output_format.schema is required"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"container": "x"}, "container is not supported"),
        ({"temperature": -1}, "temperature needs a number from 0"),
        ({"sdcp": {"resumable": True}}, "sdcp.resumable needs stream to be true"),
    ],
)
def test_a_refusal_names_the_member_as_it_was_sent(read, members, cause):
    with pytest.raises(SdcpError) as caught:
        read(**members)
    refused = errors.refusal(caught.value)
    assert (refused.status, str(refused)[: len(cause)]) == (400, cause)


def test_a_note_is_read_and_written_as_stored():
    stored = (Path(__file__).parents[2] / "fixtures" / "message-note-v1.json").read_bytes()
    reading = Reading({"add": {"a": ["number"]}}, parallel=False, inline=False, begun="answer")
    note = MessageNote(64, 2, ["END"], True, False, reading)
    assert (MessageNote.decode(stored), note.encode()) == (note, stored)
    with pytest.raises(NotReady, match="a newer release began this message"):
        MessageNote.decode(stored.replace(b'"version":1', b'"version":2'))
