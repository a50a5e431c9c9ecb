"""The output parser, fed with deltas directly."""

import pytest

from sdcp.frontend.completion import Delta
from sdcp.frontend.events import CallArguments, CallStart, Finish, Text
from sdcp.frontend.output import OutputParser
from sdcp.frontend.request import Tool, ToolChoice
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


def starts(events):
    return [event for event in events if isinstance(event, CallStart)]


def test_with_no_tool_to_call_all_output_is_text(qwen):
    output = parser(qwen, mode="none")
    assert output.parse(delta("")) == []
    assert output.parse(delta(CALL, "stop")) == [Text(CALL), Finish("stop")]


def test_text_and_calls_come_in_the_order_in_which_they_were_written(qwen):
    output = parser(qwen)
    events = output.parse(delta(f"First.{CALL}Second.{CALL}", "stop"))
    assert [*map(type, events)] == [*[Text, CallStart, CallArguments] * 2, Finish]
    assert events[-1].reason == "tool_calls"
    assert events[0:4:3] == [Text("First."), Text("Second.")]
    assert [(start.number, start.name) for start in starts(events)] == [(0, "add"), (1, "add")]
    assert events[2::3] == [CallArguments(number, '{"a": 1}') for number in (0, 1)]


def test_arguments_stream_and_a_call_that_is_cut_off_ends_by_length(qwen):
    output = parser(qwen)
    start, arguments = output.parse(delta(OPEN + '{"a'))
    assert (start.name, arguments.text) == ("add", '{"a')
    assert output.parse(delta('": ', "length")) == [CallArguments(0, '": '), Finish("length")]


def test_calls_after_the_first_are_dropped_unless_parallel(qwen):
    output = parser(qwen, parallel=False)
    assert len(starts(output.parse(delta(CALL * 2, "stop")))) == 1


def test_a_call_id_depends_only_on_the_session_and_the_place_of_the_call(qwen):
    def ids(session, pieces):
        output = parser(qwen, session)
        return [start.id for piece in pieces for start in starts(output.parse(delta(piece)))]

    assert ids("s", [CALL * 2]) == ids("s", CALL * 2)
    assert len({*ids("s", [CALL * 2]), *ids("t", [CALL * 2])}) == 4


def test_a_special_token_opens_a_call_though_it_has_no_text(tmp_path):
    hermes = tokenizer_of("hermes", tmp_path)
    tokens = hermes.encode(CALL, special=False)
    pieces = [hermes.decode([token]) for token in tokens]
    assert "<tool_call>" not in "".join(pieces)
    events = parser(hermes).parse(Delta("".join(pieces), tokens, pieces, None, None, "stop"))
    assert [*map(type, events)] == [CallStart, CallArguments, Finish]
