"""The output parser, fed with deltas directly."""

import pytest

from sdcp.frontend.completion import Delta
from sdcp.frontend.events import CallArguments, CallStart, Finish, Text
from sdcp.frontend.output import OutputParser
from sdcp.frontend.request import Message, Tool, ToolCall, ToolChoice
from sdcp.frontend.tools.toolset import ToolSet
from tests.frontend.tools.families import tokenizer_of

OPEN = '<tool_call>\n{"name": "add", "arguments": '
CALL = OPEN + '{"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tokenizer_of("qwen", tmp_path_factory.mktemp("qwen"))


def parser(tokenizer, session="s", **choice):
    return OutputParser(ToolSet([Tool("add")], ToolChoice(**choice)), tokenizer, session)


def delta(text, finish=None):
    return Delta(text, [5], [text], None, None, finish)


def test_with_no_tool_to_call_all_output_is_text(qwen):
    output = parser(qwen, mode="none")
    assert output.parse(delta("")) == []
    assert output.parse(delta(CALL, "stop")) == [Text(CALL), Finish("stop")]
    assert output.message() == Message("assistant", CALL, tool_calls=[])


def test_text_and_calls_come_in_the_order_in_which_they_were_written(qwen):
    output = parser(qwen)
    events = output.parse(delta(f"First.{CALL}Second.{CALL}", "stop"))
    assert [*map(type, events)] == [*[Text, CallStart, CallArguments] * 2, Finish]
    assert events[-1].reason == "tool_calls"
    calls = [ToolCall(events[at].id, "add", '{"a": 1}') for at in (1, 4)]
    assert output.message() == Message("assistant", "First.Second.", tool_calls=calls)


def test_arguments_stream_and_a_call_that_is_cut_off_ends_by_length(qwen):
    output = parser(qwen)
    start, arguments = output.parse(delta(OPEN + '{"a'))
    assert (start.name, arguments.text) == ("add", '{"a')
    assert output.parse(delta('": ', "length")) == [CallArguments(0, '": '), Finish("length")]
    assert output.message().tool_calls == [ToolCall(start.id, "add", '{"a": ')]


def test_calls_after_the_first_are_dropped_unless_parallel(qwen):
    output = parser(qwen, parallel=False)
    output.parse(delta(CALL * 2, "stop"))
    assert len(output.message().tool_calls) == 1


def test_a_call_id_depends_only_on_the_session_and_the_place_of_the_call(qwen):
    def ids(session, pieces):
        output = parser(qwen, session)
        for piece in pieces:
            output.parse(delta(piece))
        return [call.id for call in output.message().tool_calls]

    assert ids("s", [CALL * 2]) == ids("s", CALL * 2)
    assert len({*ids("s", [CALL * 2]), *ids("t", [CALL * 2])}) == 4


def test_a_special_token_opens_a_call_though_it_has_no_text(tmp_path):
    hermes = tokenizer_of("hermes", tmp_path)
    tokens = hermes.encode(CALL, special=False)
    pieces = [hermes.decode([token]) for token in tokens]
    assert "<tool_call>" not in "".join(pieces)
    events = parser(hermes).parse(Delta("".join(pieces), tokens, pieces, None, None, "stop"))
    assert [*map(type, events)] == [CallStart, CallArguments, Finish]
