"""The output parser, fed with deltas directly."""

import pytest

from sdcp.frontend.completion import Delta
from sdcp.frontend.events import CallArguments, CallStart, Finish, Text
from tests.frontend.chat.families import EOS, FAMILIES, Chat, tool

OPEN = '<tool_call>\n{"name": "add", "arguments": '
CALL = OPEN + '{"a": 1}}\n</tool_call>'


@pytest.fixture
def parser(tokenizer_of):
    def make(session="s", **members):
        return Chat(tokenizer_of("qwen3", "added"), tools=[tool("add")], **members).parser(session)

    return make


def delta(text, finish=None):
    return Delta(text, [EOS if finish == "stop" else 5], [text], None, None, finish)


def starts(events):
    return [event for event in events if isinstance(event, CallStart)]


def test_with_no_tool_to_call_all_output_is_text(parser):
    output = parser(tool_choice="none")
    assert output.parse(delta("")) == []
    assert output.parse(delta(CALL, "stop")) == [Text(CALL), Finish("stop")]


def test_text_and_calls_come_in_the_order_in_which_they_were_written(parser):
    events = parser().parse(delta(f"First.{CALL}Second.{CALL}", "stop"))
    assert [*map(type, events)] == [*[Text, CallStart, CallArguments] * 2, Finish]
    assert events[-1].reason == "tool_calls"
    assert events[0:4:3] == [Text("First."), Text("Second.")]
    assert [(start.number, start.name) for start in starts(events)] == [(0, "add"), (1, "add")]
    assert events[2::3] == [CallArguments(number, '{"a": 1}') for number in (0, 1)]


def test_arguments_stream_and_a_call_that_is_cut_off_ends_by_length(parser):
    output = parser()
    start, arguments = output.parse(delta(OPEN + '{"a'))
    assert (start.name, arguments.text) == ("add", '{"a')
    assert output.parse(delta('": ', "length")) == [CallArguments(0, '": '), Finish("length")]


def test_calls_after_the_first_are_dropped_unless_parallel(parser):
    events = parser(parallel_tool_calls=False).parse(delta(CALL * 2, "stop"))
    assert [*map(type, events)] == [CallStart, CallArguments, Finish]


def test_a_call_id_depends_only_on_the_session_and_the_place_of_the_call(parser):
    def ids(session, pieces):
        output = parser(session)
        return [start.id for piece in pieces for start in starts(output.parse(delta(piece)))]

    assert ids("s", [CALL * 2]) == ids("s", CALL * 2)
    assert len({*ids("s", [CALL * 2]), *ids("t", [CALL * 2])}) == 4


def test_a_string_that_a_stop_string_cuts_is_not_passed_off_as_whole(tokenizer_of):
    chat = Chat(tokenizer_of("qwen3-coder"))
    parser = chat.parser()
    *deltas, last = chat.deltas(FAMILIES["qwen3-coder"].calls.split("lo")[0], None)
    events = [
        e for each in (*deltas, last._replace(finish_reason="stop")) for e in parser.parse(each)
    ]
    assert "".join(e.text for e in events if isinstance(e, CallArguments)) == '{"city": "Os'


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt-oss"])
def test_the_tokens_between_the_markers_count_as_reasoning(tokenizer_of, family):
    chat, how = Chat(tokenizer_of(family)), FAMILIES[family]
    parser = chat.parser()
    for each in chat.deltas(how.thought.replace("\n", "") % "Seven é" + how.answer % "Answer"):
        parser.parse(each)
    assert parser.reasoning_tokens == len("Seven é".encode())
