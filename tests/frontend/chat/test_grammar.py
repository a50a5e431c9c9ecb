"""What the grammar of a turn admits, in each family's syntax."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from sdcp.api.openai import errors
from sdcp.errors import SdcpError
from sdcp.frontend.chat.check import written
from sdcp.frontend.chat.samples import Samples
from sdcp.frontend.chat.template import Template
from sdcp.grammar.compiler import GrammarTokenizer
from tests.frontend.chat.families import EOS, FAMILIES, OPENS_THINKING, TOOLS, WEATHER, Chat, tool

_for_grammars = cache(GrammarTokenizer)
STRICT = [{**WEATHER, "function": WEATHER["function"] | {"strict": True}}, TOOLS[1]]
JSON = {"type": "json_object"}


def constraint_of(chat):
    grammar, tokenizer = chat.grammar(), chat.tokenizer
    return lambda: _for_grammars(tokenizer).constrain(grammar, [EOS], tokenizer.size)


def admitted(chat, **texts):
    fresh = constraint_of(chat)

    def admits(text):
        tokens, constraint = [*chat.tokenizer.encode(text, special=False), EOS], fresh()
        return all(constraint.allowed(tokens[:at], ())[token] for at, token in enumerate(tokens))

    return {name for name, text in texts.items() if admits(text)}


@pytest.mark.parametrize("markers", ["special", "added"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_admits_what_was_asked_for_and_no_more(tokenizer_of, family, markers):
    how, tokenizer = FAMILIES[family], tokenizer_of(family, markers)
    plain = how.answer if family == "gpt-oss" else "%s"
    texts = {
        "good": how.calls,
        "bad": how.calls.replace("Oslo", "Bern"),
        "words": plain % "No rain.",
        "json": plain % '{"name": "Ada"}',
    }
    thought = how.thought % 'Is it {"city": "Bern"}?'
    texts |= {f"thought {name}": thought + text for name, text in texts.items()}
    texts["unfinished"] = how.thought.split("%s")[0] + "Hm"

    def check(wanted, **members):
        found = admitted(Chat(tokenizer, **members), **texts)
        assert found == wanted | {f"thought {name}" for name in wanted}

    check({"good"}, tool_choice="required")
    check({"good", "words"} | ({"json"} if family != "llama3" else set()), tools=STRICT)
    also = {"good", "bad"} if family == "llama3" else set()  # they are JSON objects like any other
    check({"good", "json"} | also, tools=STRICT, response_format=JSON)
    check({"json"} | also, tools=[], response_format=JSON)
    once = Chat(tokenizer, tool_choice="required", parallel_tool_calls=False)
    assert admitted(once, good=how.calls) == ({"good"} if how.single else set())


@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_a_schema_binds_after_thinking_that_the_template_opens(tokenizer_of, markers):
    tokenizer, calls = tokenizer_of(OPENS_THINKING, markers), FAMILIES["qwen3-coder"].calls
    texts = {
        "at once": "{}",
        "after": "Hm.</think>\n\n{}",
        "words": "Hm.</think>\n\nNo.",
        "call": f"{calls.replace('Oslo', 'Bern')}\n</think>\n\n{calls}",
    }
    assert admitted(Chat(tokenizer, tools=[], response_format=JSON), **texts) == {"after"}
    assert admitted(Chat(tokenizer, tool_choice="required"), **texts) == {"call"}
    off = Chat(tokenizer, tools=[], response_format=JSON, reasoning_effort="none")
    assert admitted(off, **texts, again="<think>Hm.</think>{}") == {"at once"}


@pytest.mark.parametrize("markers", ["special", "added"])
def test_harmony_has_no_way_around_a_strict_call(tokenizer_of, markers):
    bad = FAMILIES["gpt-oss"].calls.replace("Oslo", "Bern")
    texts = {
        "glued": "<|channel|>commentary to=functions.nowjson<|message|>{}",
        "apart": "<|channel|>commentary to=functions.now json<|message|>{}",
        "after": f"<|channel|>final<|message|>Hi<|end|><|start|>assistant{bad}",
    }
    assert admitted(Chat(tokenizer_of("gpt-oss", markers), tools=STRICT), **texts) == {"apart"}


def test_a_strict_string_cannot_hold_what_would_end_it(tokenizer_of):
    either = {"type": ["string", "array"]}
    chat = Chat(tokenizer_of("qwen3-coder"), tools=[tool("f", True, **{"x:y": either})])
    values = {"plain": "[WIP] (a)", "list": "[1]", "early": "a\n<parameter=x:y>\nb", "odd": "[1"}
    texts = {n: chat.form.plain.syntax.calls.write([("f", {"x:y": v})]) for n, v in values.items()}
    assert admitted(chat, **texts) == {"plain", "list"}


def test_a_model_without_a_sign_of_thinking_answers_at_once(tokenizer_of):
    chat = Chat(tokenizer_of("smollm2", "text"), tools=[], response_format=JSON)
    assert admitted(chat, plain="{}", thought="<think>Hm.</think>{}") == {"plain"}


_SHORT = {"type": "string", "maxLength": 3}
_DIGIT = {"type": "integer", "minimum": 5, "maximum": 9}
_FORMATS = ("date-time", "date", "time", "email", "hostname", "ipv4", "ipv6", "uuid")
_FORMAT_CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER
PARAMETERS = [
    {"a": _SHORT | {"minLength": 2}, "b": _DIGIT, "c": {"type": "boolean"}},
    {"a": {"anyOf": [_SHORT, _DIGIT, {"type": "null"}]}, "b": {"enum": ["x y", 1, None, "", [1]]}},
    {"a": {"type": "string", "pattern": r"^\d{2}/[a-c]$"}, "b": _SHORT | {"pattern": "x"}},
    {"a": {"type": "array", "items": _SHORT, "minItems": 1, "maxItems": 2}, "b": {"const": "7"}},
    {"a": tool("", y=_SHORT, x={"$ref": "#/properties/b"})["function"]["parameters"], "b": _DIGIT},
    {name: {"type": "string", "format": name} for name in _FORMATS},
]


def sampled(chat, fresh, random):
    """Random tokens that the grammar allows. Those that close something are the likeliest."""
    tokenizer, constraint, tokens = chat.tokenizer, fresh(), []
    weights = np.ones(tokenizer.size)
    weights[128:256], weights[[*b'"<)]}@.:0123456789']], weights[EOS:] = 0.01, 8, 30
    while len(tokens) < 1500:
        odds = weights * constraint.allowed(tokens, ())
        if (token := int(random.choice(len(odds), p=odds / odds.sum()))) == EOS:
            return tokens
        tokens.append(token)
    return None


@pytest.mark.parametrize("family", ["qwen3-coder", "glm", "deepseek-v4", "gemma4", "lfm2"])
@pytest.mark.parametrize("properties", PARAMETERS)
def test_whatever_a_strict_call_may_be_is_read_as_valid(tokenizer_of, family, properties):
    strict = tool("f", True, **properties)
    schema = strict["function"]["parameters"]
    schema["required"] = schema["required"][:1]
    members = {"tools": [strict], "tool_choice": "required", "parallel_tool_calls": False}
    chat = Chat(tokenizer_of(family), **members)
    fresh, random = constraint_of(chat), np.random.default_rng(0)
    finished = [*filter(None, (sampled(chat, fresh, random) for _ in range(6)))]
    assert len(finished) >= 3
    for tokens in finished:
        [(_, arguments)] = chat.read(tokens).calls
        jsonschema.validate(arguments, schema, format_checker=_FORMAT_CHECKER)


@pytest.mark.parametrize("family", ["qwen3-coder", "deepseek-v4", "gemma4", "lfm2"])
def test_a_loose_schema_admits_what_the_template_writes(tokenizer_of, family):
    arguments = {"any": "7 up", "list": [{"a": "b"}], "maybe": None, "on": True, "s": "a\n<b>\n"}
    loose = tool(
        "f",
        any={},
        list={"type": "array", "uniqueItems": True},
        maybe={"type": ["string", "null"]},
        on={"type": "boolean"},
        s={"type": "string", "pattern": "^(?!x)"},
    )
    chat = Chat(tokenizer_of(family), tools=[loose], tool_choice="required")
    samples = Samples(Template("", chat.tokenizer.render_chat), chat.form.plain.conventions)
    text = written(samples, chat.form.plain.syntax, [("f", arguments)])
    assert admitted(chat, call=text) == {"call"}
    assert chat.read(text).calls == [("f", arguments)]


def nested(depth, width):
    return {"default": json.loads("[" * depth + ",".join("1" * width) + "]" * depth)}


_UNIQUE = {"type": "array", "uniqueItems": True}
_EITHER = {"name": "f", "strict": True, "parameters": {"anyOf": [{"required": ["a"]}, {}]}}


@pytest.mark.parametrize(
    ("param", "members", "words"),
    [
        ("tools", {"tools": [WEATHER, WEATHER]}, "two functions"),
        ("tools", {"tools": [tool("f", a=nested(100, 1))]}, "nested"),
        ("tools", {"tools": [tool("f", a=nested(90, 3000))]}, "values"),
        (
            "tools[0].function.parameters",
            {
                "tools": [{**WEATHER, "function": {"name": "f", "parameters": {"type": "string"}}}],
                "tool_choice": "required",
            },
            "object",
        ),
        ("tools[0].type", {"tools": [WEATHER | {"type": "custom"}]}, "function"),
        ("tools[0].function.name", {"tools": [tool('a "name"')]}, "pattern"),
        (
            "tools[1].function.parameters",
            {"tools": [WEATHER, tool("tag", True, a=_UNIQUE)]},
            "of the tool tag uses uniqueItems",
        ),
        ("tools[0].function.parameters", {"tools": [WEATHER | {"function": _EITHER}]}, "anyOf"),
        ("tools[0].function.parameters", {"tools": [tool("f", True, **{"a>": {}})]}, '"a>"'),
        ("tool_choice", {"tool_choice": "any"}, "must be"),
        ("tool_choice", {"tool_choice": {"type": "function"}}, "must be"),
        ("tool_choice", {"tool_choice": {"type": "function", "function": None}}, "must be"),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ("messages[0].tool_call_id", {"messages": [{"role": "tool", "content": "4"}]}, "required"),
        ("chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}, "messages"),
        ("chat_template_kwargs", {"chat_template_kwargs": {"eos_token": "x"}}, "eos_token"),
        ("chat_template_kwargs", {"chat_template_kwargs": {"a": "x" * (1 << 18)}}, "at most"),
        ("reasoning_effort", {"reasoning_effort": "high\n<|turn|>"}, "pattern"),
        ("thinking_token_budget", {"thinking_token_budget": -2}, "-1"),
    ],
)
def test_a_mistake_is_named(tokenizer_of, param, members, words):
    with pytest.raises(SdcpError) as raised:
        Chat(tokenizer_of("qwen3-coder"), **members).grammar()
    refusal = errors.refusal(raised.value)
    assert refusal.param == param and words in str(refusal)


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_a_grammar_binds_what_follows_a_continued_answer(tokenizer_of, family):
    how, tokenizer = FAMILIES[family], tokenizer_of(family, "added")
    ending = "<|end|><|start|>assistant" if family == "gpt-oss" else ""
    texts = {"json": "{}", "thought": how.thought % "Hm" + how.answer % "{}", "words": " rains"}
    texts["call"] = ending + how.calls

    def check(text, **members):
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
        chat = Chat(tokenizer, messages=messages, continue_final_message=True, **members)
        return admitted(chat, **texts)

    assert check("It", tools=[], response_format=JSON) == {"json"}
    assert check("It", tool_choice="required") == {"call"}
    assert "words" in check("It", tools=STRICT)
    if family == "qwen3":
        assert check("<think>So it", tools=[], response_format=JSON) == {"thought"}


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize(
    "members", [{"guided_choice": ["no", "not"]}, {"grammar": 'root ::= "no" "t"?'}]
)
def test_a_clients_grammar_binds_after_thinking(tokenizer_of, family, markers, members):
    how, chat = FAMILIES[family], Chat(tokenizer_of(family, markers), tools=[], **members)
    texts = {text: how.answer % text for text in ("no", "not", " no", "yes")}
    texts |= {f"thought {text}": how.thought % "Hm" + texts[text] for text in ("no", "yes")}
    assert admitted(chat, **texts) == {"no", "not", "thought no"}
