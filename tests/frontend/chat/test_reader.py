"""How each family's thinking, text and calls are read."""

import json
import random

import pytest

from sdcp.frontend.chat.reader import Reader
from sdcp.frontend.chat.syntax import atoms
from sdcp.frontend.events import CallArguments, CallStart, Reasoning, Text
from tests.frontend.chat.families import BOTH, FAMILIES, OPENS_THINKING, OSLO, Chat, Said, tool

EVERY = pytest.mark.parametrize("family", FAMILIES)
MARKERS = pytest.mark.parametrize("markers", ["special", "added", "text"])
ONE, NOW = BOTH[:1], BOTH[1:]


@EVERY
@MARKERS
def test_calls_are_read_and_none_inside_thinking(tokenizer_of, family, markers):
    chat, how = Chat(tokenizer_of(family, markers)), FAMILIES[family]
    calls = ONE if how.single else BOTH
    assert chat.read(how.calls) == Said(calls=calls)
    assert chat.read(how.thought % "Hm." + how.calls) == Said("Hm.", "", calls)
    rejected = chat.read(how.thought % f"Perhaps {how.calls}? No." + how.answer % "No need.")
    assert (rejected.text, rejected.calls) == ("No need.", [])
    assert rejected.reasoning.startswith("Perhaps") and "Oslo" in rejected.reasoning
    once = chat.read(how.thought % how.calls + how.calls)
    assert (once.text, once.calls) == ("", calls)
    assert chat.read(how.thought.split("%s")[0] + how.calls, "length").calls == []


@EVERY
def test_thinking_is_apart_without_tools_too(tokenizer_of, family):
    chat, how = Chat(tokenizer_of(family), tools=[]), FAMILIES[family]
    said = chat.read(how.thought % "One.\n\nTwo." + how.answer % "1 < 2\n")
    assert said in (Said("One.\n\nTwo.", "1 < 2\n"), Said("One.\n\nTwo.", "1 < 2"))
    assert said.text.endswith("\n") or family == "granite"


@EVERY
def test_a_call_of_an_unknown_tool_stays_text(tokenizer_of, family):
    chat = Chat(tokenizer_of(family, "text"), tools=[tool("weathe"), tool("weather2")])
    said = chat.read(FAMILIES[family].calls)
    assert said.calls == [] and "Oslo" in said.text


@EVERY
def test_a_stop_string_that_holds_text_back_moves_no_marker(tokenizer_of, family):
    how = FAMILIES[family]
    chat = Chat(tokenizer_of(family), stop=["Oslo!", "\nUser:", ".\n\nX", "weather!", "2!", "}!"])
    assert chat.read(how.thought % "Hm." + how.calls) == Said(
        "Hm.", "", ONE if how.single else BOTH
    )


def call(arguments=OSLO, name="weather", key="arguments"):
    return f'{{"name": "{name}", "{key}": {json.dumps(arguments)}}}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


AWKWARD = {"q": 'a "}\\', "r": [{"s": "</tool_call>"}]}
CODER = FAMILIES["qwen3-coder"].calls.split("\n<tool_call>")[0]
FINAL, START = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
READINGS = [
    ("qwen3", f"Wait.\n\n{tagged(call())}\n{tagged(call({}, 'now'))}\n", Said("", "Wait.", BOTH)),
    ("qwen3", f"1 <{tagged(call(AWKWARD))} Done.", Said("", "1 < Done.", [("weather", AWKWARD)])),
    ("qwen3", tagged(f'{{"arguments": {json.dumps(OSLO)}, "name": "weather"}}'), Said(calls=ONE)),
    ("qwen3", tagged(call(json.dumps(OSLO))), Said(calls=ONE)),
    ("qwen3", tagged('{"name": "now"}'), Said(calls=NOW)),
    ("qwen3", tagged(call(None, "now")), Said(calls=NOW)),
    ("qwen3", tagged(call()[:-1]), Said(calls=ONE)),
    ("qwen3", tagged(f"[{call()}]"), Said(calls=ONE)),
    ("qwen3", f"<tool_call>{call()}<tool_call>{call({}, 'now')}", Said(calls=BOTH)),
    ("qwen3", "<think>a</think>\n<think>b</think>c", Said("ab", "c")),
    ("qwen3", "<think>\n\n</think>\n\nc", Said("", "c")),
    ("qwen3", "\n</think>\n\nc", Said("", "c")),
    ("qwen3", f"{tagged(call())}<think>{tagged(call({}, 'now'))}</think>", None),
    ("qwen3", f"Try <think>.\n{tagged(call())}", Said("", "Try <think>.", ONE)),
    ("smollm2", f"<tool_call>[{call()},\n{call({}, 'now')}]</tool_call>", Said(calls=BOTH)),
    ("llama3", " " + call(key="parameters"), Said(calls=ONE)),
    ("llama3", f"[{call(key='parameters')}]", Said(calls=ONE)),
    ("llama3", f"{call(key='parameters')}; {call({}, 'now')}", Said(calls=ONE)),
    ("llama3", '{"type": "function", "name": "now", "parameters": {}}', Said(calls=NOW)),
    ("mistral-nemo", f"[TOOL_CALLS] [{call()}, {call({}, 'now')}]", Said(calls=BOTH)),
    ("mistral", f"So.{FAMILIES['mistral'].calls}", Said("", "So.", BOTH)),
    ("qwen3-coder", "So.\n" + CODER.removeprefix("<tool_call>\n"), Said("", "So.", ONE)),
    ("qwen3-coder", CODER.replace("\n", ""), Said(calls=ONE)),
    ("qwen3-coder", CODER.replace("2\n</parameter>", "2"), Said(calls=ONE)),
    ("qwen3-coder", CODER.removesuffix("\n</function>\n</tool_call>"), Said(calls=ONE)),
    ("lfm2", "<|tool_call_start|>[weather(city='Oslo',days = 2,)]<|tool_call_end|>So.",
     Said("", "So.", ONE)),
    ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{json.dumps(OSLO)}",
     Said(calls=ONE)),
    ("gpt-oss", f"<|channel|>commentary<|message|>Wait.{START}{FAMILIES['gpt-oss'].calls}<|call|>",
     Said("", "Wait.", ONE)),
    ("gpt-oss", f"<|channel|>analysis to=python<|message|>1+1{START}{FINAL}2", Said("1+1", "2")),
    ("gpt-oss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|chan", Said("Hm")),
    ("gpt-oss", f"<|channel|>commentary<|message|>Plan.{START}{FINAL}So.", Said("", "Plan.\nSo.")),
    ("gpt-oss", "<|channel|>final So it is", Said("", "So it is")),
    ("gpt-oss", f"<|channel|>analysis<|message|>A<|end|>assistant{FINAL}B", Said("A", "B")),
    ("gpt-oss", "<|channel|>commentary to=functions.now<|message|>", Said(calls=NOW)),
    ("qwen3-coder", CODER.replace("Oslo\n</parameter>", "Oslo"), Said(calls=ONE)),
    ("qwen3-coder", CODER.replace("</function>\n", ""), Said(calls=ONE)),
    ("qwen3-coder", FAMILIES["qwen3-coder"].calls.replace("2\n</parameter>", "2"),
     Said(calls=BOTH)),
    ("mistral", "[TOOL_CALLS]now{}\n[1] is", Said("", "\n[1] is", NOW)),
    ("mistral-nemo", f"[TOOL_CALLS][{call(name='no')}, {call()}]",
     Said("", f"[TOOL_CALLS][{call(name='no')}", ONE)),
    ("kimi", FAMILIES["kimi"].calls.removeprefix("<|calls_section_begin|>"), Said(calls=BOTH)),
    ("granite", f"<tool_call>[{call()}]", Said(calls=ONE)),
    *(("pythonic", f"[now(a={written}, b=True)]", Said(calls=[("now", {"a": value, "b": True})]))
      for written, value in [
        ("'it's ok'", "it's ok"), ('"say "hi", f("x") now"', 'say "hi", f("x") now'),
        ('"""x\ny"""', "x\ny"), (r'"a\"b\n"', 'a"b\n'), ("('a', 1)", ["a", 1]),
    ]),
    *(("gemma4", f"<|tool_call>call:now{{{written},b:true}}<tool_call|>",
       Said(calls=[("now", {"a": value, "b": True})]))
      for written, value in [
        ("a:New York", "New York"), ("a:https://x.org/a", "https://x.org/a"), ('"a":"x"', "x"),
        ('<|"|>a<|"|>:<|"|>x<|"|>', "x"),
    ]),
    ("gpt-oss", f"{FINAL}So.<|return|>", Said("", "So.")),
    ("gpt-oss", f"{FINAL}So.{START}{FINAL}", Said("", "So.")),
    ("gpt-oss", "No header.", Said("", "No header.")),
    *((family, text, Said(text=text)) for family in ("qwen3", "llama3", "pythonic") for text in (
        "", " Plain <b>text</b> with a <tool \n", tagged(call(name="unknown")), tagged("{oops}"),
        "<tool_call>[]</tool_call>", '<tool_call>{"name": "wea', '{"answer": {"a": 1}}', "[1, 2]",
        '{"name": "Ada", "age": 36}', '{"name": ["weather"]}', "Use <think> and </think>.",
        f"Say <think>{tagged(call())}</think> to it.", "<thin", "\n\n",
    )),
]  # fmt: skip


@pytest.mark.parametrize(("family", "text", "said"), READINGS)
def test_what_models_write_carelessly(tokenizer_of, family, text, said):
    said = said or Said(tagged(call({}, "now")), "", ONE)
    assert Chat(tokenizer_of(family, "text")).read(text) == said


@pytest.mark.parametrize("family", ["deepseek-v3", "kimi", "mistral", "qwen3", "glm"])
def test_a_call_counts_after_one_of_an_unknown_tool(tokenizer_of, family):
    text = FAMILIES[family].calls.replace("weather", "other")
    assert Chat(tokenizer_of(family)).read(text).calls == NOW


@pytest.mark.parametrize("family", ["lfm2", "glm", "qwen3-coder"])
def test_endless_white_space_is_never_held_back_in_full(tokenizer_of, family):
    chat = Chat(tokenizer_of(family))
    for before in (FAMILIES[family].calls.split(end)[0] + end for end in ("weather", "2")):
        parser = chat.parser()
        for delta in chat.deltas(before + " " * 2000, finish=None):
            parser.parse(delta)
        assert len(parser._reader._scanner.text) < 600


@EVERY
def test_damaged_output_is_read_alike_whole_and_letter_by_letter(tokenizer_of, family):
    chat, how, choices = Chat(tokenizer_of(family, "text")), FAMILIES[family], random.Random(0)

    def events(pieces):
        reader = Reader(chat.form.syntax, chat.reading, "s", opened=False)
        for piece in pieces:
            reader.read(piece)
        reader.finish(stopped=True)
        return reader.events()

    for _ in range(40):
        parts = atoms(how.thought % "Hm." + how.calls)
        for at in choices.sample(range(len(parts)), 3):
            parts[at] = choices.choice(["", choices.choice(parts), parts[at] * 2])
        text = "".join(parts)
        assert events(text) == events([text]), text


def test_the_name_of_a_special_token_is_only_text(tokenizer_of):
    chat = Chat(tokenizer_of("gpt-oss"))
    quote = f"It is {START}{FAMILIES['gpt-oss'].calls}"
    tokens = [*chat.tokenizer.encode("<|channel|>analysis<|message|>"), *quote.encode()]
    assert chat.read(tokens) == Said(quote)


@MARKERS
def test_the_template_may_open_thinking_or_close_it(tokenizer_of, markers):
    tokenizer = tokenizer_of(OPENS_THINKING, markers)
    assert Chat(tokenizer).read(f"{CODER}\n</think>\n\nNo.")[1:] == ("No.", [])
    assert Chat(tokenizer).read("<think>\nAgain.</think>Yes.") == Said("Again.", "Yes.")
    assert Chat(tokenizer).read("Cut sho", "length") == Said("Cut sho")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert Chat(tokenizer, **off).read(f"So. {CODER}") == Said("", "So.", ONE)


def test_inline_thinking_keeps_its_markers_and_still_holds_no_call(tokenizer_of):
    thought = f"<think>\n{tagged(call())}\n</think>\n\nSo."
    chat = Chat(tokenizer_of("qwen3", "added"), inline=True)
    assert chat.read(thought + tagged(call({}, "now"))) == Said("", thought, NOW)
    assert Chat(chat.tokenizer, inline=True, tools=[]).read(thought) == Said("", thought)


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "007", "007"),
        (TEXT, "true", "true"),
        (TEXT, '"a"', '"a"'),
        (TEXT, "\n  a\n", "\n  a\n"),
        (TEXT, "a\n</parameter> b </function>\n</tool_call> c", None),
        ({"type": "str"}, "7", "7"),
        (NUMBER, " 7 ", 7),
        (NUMBER, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"anyOf": [TEXT, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None of it", "None of it"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "[7]", "[7]"),
        ({"$ref": "#/properties/other"}, "7", "7"),
        ({"$ref": "#/properties/value"}, "7", 7),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_gives_a_parameter_its_type(tokenizer_of, schema, written, value):
    tools = [tool("f", value=schema, other=TEXT)]
    text = f"<tool_call>\n<function=f>\n<parameter=value>\n{written}\n</parameter>\n</function>"
    said = Chat(tokenizer_of("qwen3-coder", "text"), tools=tools).read(text)
    assert said == Said(calls=[("f", {"value": written if value is None else value})])


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"lfm2", "pythonic"}))
def test_a_long_string_streams_and_stays_open_if_it_is_cut_short(tokenizer_of, family):
    chat = Chat(tokenizer_of(family), tools=[tool("weather", city=TEXT)])
    text = FAMILIES[family].calls.split("Oslo")[0] + "Os"
    start, *parts = chat.events(text, finish=None)
    assert isinstance(start, CallStart) and {*map(type, parts)} == {CallArguments}
    assert "".join(part.text for part in parts) == '{"city": "Os'
    assert chat.read(text, "length", parse=str).calls == [("weather", '{"city": "Os')]


def test_thinking_and_text_are_not_held_back(tokenizer_of):
    chat = Chat(tokenizer_of("qwen3"))
    assert chat.events("<think>a</think>b", None) == [Reasoning("a"), Text("b")]
    events = Chat(tokenizer_of("llama3")).events('{"answer": "lo', None)
    assert "".join(event.text for event in events) == '{"answer": "lo'
