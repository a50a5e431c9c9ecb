"""Each family's prompts, the reading of its output, and what its grammars admit."""

import json
import re

import pytest

from sdcp.api.openai import errors
from sdcp.api.openai.schema import ChatBody
from sdcp.errors import SdcpError
from sdcp.frontend.events import CallArguments, CallStart, Text
from sdcp.frontend.prepare import encode
from sdcp.frontend.tools.formats import HERMES, LLAMA_3, SMOLLM2, format_of
from sdcp.frontend.tools.reader import CallReader
from sdcp.frontend.tools.toolset import ToolSet
from sdcp.grammar.compiler import GrammarTokenizer
from tests.frontend.tools.families import TOOLS, WEATHER, tokenizer_of, tool
from tests.support.tiny_tokenizer import EOS

OSLO = '{"city": "Oslo", "days": 2}'
AWKWARD = r'{"q": "a \"}\\", "r": [{"s": "</tool_call>"}]}'
QUESTION = [{"role": "user", "content": "Rain?"}]


def call(arguments=OSLO, name="weather", key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


ONE, NOW = [("weather", OSLO)], [("now", "{}")]
READINGS = [
    (HERMES, tagged(call()), "", ONE),
    (HERMES, f"Wait.\n\n{tagged(call())}\n{tagged(call('{}', 'now'))}\n", "Wait.", ONE + NOW),
    (HERMES, f"1 <{tagged(call(AWKWARD))} Done.", "1 < Done.", [("weather", AWKWARD)]),
    (HERMES, tagged(f'{{"arguments": {OSLO}, "name": "weather"}}'), "", ONE),
    (HERMES, tagged(call(json.dumps(OSLO))), "", ONE),
    (HERMES, tagged('{"name": "now"}'), "", NOW),
    (HERMES, tagged(call("null", "now")), "", NOW),
    (HERMES, tagged(call()[:-1]), "", ONE),
    (HERMES, f"<tool_call>{call()}<tool_call>{call('{}', 'now')}", "", ONE + NOW),
    (HERMES, "<tool_call>" + call()[:-8], "", [("weather", OSLO[:-7])]),
    (SMOLLM2, f"<tool_call>[{call()},\n{call('{}', 'now')}]</tool_call>", "", ONE + NOW),
    (LLAMA_3, " " + call(key="parameters"), "", ONE),
    (LLAMA_3, f"[{call(key='parameters')}]", "", ONE),
    (LLAMA_3, f"{call(key='parameters')}; {call('{}', 'now')}", "", ONE),
    (LLAMA_3, '{"type": "function", "name": "now", "parameters": {}}', "", NOW),
    *((form, text, text, []) for form in (HERMES, LLAMA_3) for text in (
        "", " Plain <b>text</b> with a <tool \n", tagged(call(name="unknown")), tagged("{oops}"),
        "<tool_call>[]</tool_call>", '<tool_call>{"name": "wea', '{"answer": {"a": 1}}', "[1, 2]",
        '{"name": "Ada", "age": 36}', '{"name": ["weather"]}',
    )),
]  # fmt: skip


@pytest.mark.parametrize(("form", "text", "content", "calls"), READINGS)
def test_text_is_parted_alike_wherever_it_is_cut(form, text, content, calls):
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        reader, said, found = CallReader(form, ["weather", "now"], True, "s"), "", []
        for number, piece in enumerate(pieces, 1):
            for event in reader.read(piece, last=number == len(pieces)):
                match event:
                    case Text(more):
                        said += more
                    case CallStart(name=name):
                        found.append((name, ""))
                    case CallArguments(at, more):
                        found[at] = (found[at][0], found[at][1] + more)
        assert (said, found) == (content, calls)


def test_arguments_and_plain_text_are_not_held_back():
    _, part = CallReader(HERMES, ["weather"], True, "s").read("<tool_call>" + call()[:-8], False)
    assert part.text == OSLO[:-7]
    [part] = CallReader(LLAMA_3, ["weather"], True, "s").read('{"answer": "lo', False)
    assert part.text.endswith("lo")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    names = ("qwen", "hermes", "llama", "smollm2", "other")
    return {name: tokenizer_of(name, folder / name) for name in names}


def prepared(tokenizer, **members):
    """The prompt and the grammar of a chat request with these members."""
    body = ChatBody.parse(json.dumps({"messages": QUESTION, "tools": TOOLS, **members}).encode())
    request = body.request()
    tools = ToolSet(request.tools, request.tool_choice)
    grammar = tools.enforce(request.params, tokenizer).constraint
    return encode(request.prompts[0], tokenizer, tools.described), grammar


def written(family, *calls):
    if family == "smollm2":
        return f"<tool_call>[{', '.join(call(*each) for each in calls)}]</tool_call>"
    if family == "llama":
        return "".join(call(*each, key="parameters") for each in calls)
    return "\n".join(tagged(call(*each)) for each in calls)


FAMILIES = pytest.mark.parametrize("family", ["qwen", "hermes", "llama", "smollm2"])


@FAMILIES
def test_a_prompt_has_the_tools_the_earlier_call_and_its_result(tokenizers, family):
    earlier = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [earlier]},
        {"role": "tool", "tool_call_id": "1", "content": "sleet"},
    ]
    tokenizer = tokenizers[family]
    for choice in ("auto", "none"):
        text = prompt_of(tokenizer, messages=messages, tool_choice=choice)
        assert "Be brief." in text and "sleet" in text.partition(written(family, (OSLO,)))[2]
        assert ("Lima" in text) == (choice == "auto")


def prompt_of(tokenizer, **members):
    prompt, _ = prepared(tokenizer, **members)
    return b"".join(map(tokenizer.token_bytes, prompt)).decode()


def earlier_calls(*names, **members):
    calls = [{"id": name, "function": {"name": name}, **members} for name in names]
    return {"role": "assistant", "tool_calls": calls, **members}


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize(
    ("family", "order"), [("qwen", "ABCba"), ("hermes", "ABCba"), ("llama", "BbAaC")]
)
def test_parallel_calls_and_their_results_are_all_in_the_prompt(tokenizers, family, order, choice):
    results = [{"role": "tool", "tool_call_id": f"@{n.upper()}", "content": f"@{n}"} for n in "ba"]
    messages = [*QUESTION, earlier_calls("@A", "@B", "@C"), *results]
    text = prompt_of(tokenizers[family], messages=messages, tool_choice=choice)
    assert "".join(re.findall("@(.)", text)) == order


@FAMILIES
def test_a_parameter_may_be_null(tokenizers, family):
    assert '"null"' in prompt_of(tokenizers[family], tools=[tool("f", a={"type": ["null"]})])


def test_what_client_libraries_add_to_a_message_is_taken(tokenizers):
    turn = earlier_calls("now", provider_specific_fields={"refusal": None})
    messages = [*QUESTION, turn | {"reasoning_content": "Clouds first."}]
    assert "Clouds first." in prompt_of(tokenizers["qwen"], messages=messages)


def nested(depth, width):
    return {"default": json.loads("[" * depth + ",".join("1" * width) + "]" * depth)}


@FAMILIES
def test_a_grammar_admits_what_was_asked_for_and_no_more(tokenizers, family):
    tokenizer = tokenizers[family]
    grammar_tokenizer = GrammarTokenizer(tokenizer)
    texts = {
        "good": written(family, (OSLO,)),
        "bad": written(family, (OSLO.replace("2", "9"),)),
        "other": written(family, ("{}", "now")),
        "two": written(family, (OSLO,), ("{}", "now")),
        "words": "[1] No rain.",
        "json": '{"name": "Ada"}',
    }

    if family == "llama":  # which is read as a call too
        texts["listed"] = f"[{texts['bad']}]"

    def admitted(**members):
        _, grammar = prepared(tokenizer, **members)
        names = set()
        for name, text in texts.items():
            tokens = tokenizer.encode(text, special=False)
            constraint = grammar_tokenizer.constrain(grammar, [EOS], tokenizer.size)
            if all(constraint.allowed(tokens[:at], ())[t] for at, t in enumerate([*tokens, EOS])):
                names.add(name)
        return names

    two = set() if family == "llama" else {"two"}
    free = {"words"} if family == "llama" else {"words", "json"}
    strict = [tool("weather", True, **WEATHER["function"]["parameters"]["properties"]), TOOLS[1]]
    assert admitted(tool_choice="required") == {"good", "other"} | two
    assert admitted(tool_choice="required", parallel_tool_calls=False) == {"good", "other"}
    assert admitted(tool_choice={"type": "function", "function": {"name": "weather"}}) == {"good"}
    assert admitted(tools=strict) == {"good", "other"} | two | free
    either = admitted(response_format={"type": "json_object"})
    assert either - {"bad"} == {"good", "other", "json"} | two
    assert prepared(tokenizer)[1] is None


def test_the_format_is_told_from_the_template(tokenizers):
    forms = [format_of(tokenizers[name]) for name in ("qwen", "hermes", "llama", "smollm2")]
    assert forms == [HERMES, HERMES, LLAMA_3, SMOLLM2]
    with pytest.raises(SdcpError, match="none of the formats"):
        prepared(tokenizers["other"])


@pytest.mark.parametrize(
    ("param", "members"),
    [
        ("tools", {"tools": [WEATHER, WEATHER]}),
        ("tools", {"tools": [tool("f", a=nested(100, 1))]}),
        ("tools", {"tools": [tool("f", a=nested(90, 3000))]}),
        (
            "tools[0].function.parameters",
            {
                "tools": [{**WEATHER, "function": {"name": "f", "parameters": {"type": "string"}}}],
                "tool_choice": "required",
            },
        ),
        ("tools[0].type", {"tools": [WEATHER | {"type": "custom"}]}),
        ("tools[0].function.name", {"tools": [tool('a "name"')]}),
        ("tools[1].function.parameters", {"tools": [WEATHER, tool("f", True, a={"not": {}})]}),
        ("tool_choice", {"tool_choice": "any"}),
        ("tool_choice", {"tool_choice": {"type": "function"}}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": None}}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("messages[0].tool_call_id", {"messages": [{"role": "tool", "content": "4"}]}),
    ],
)
def test_a_mistake_is_named(tokenizers, param, members):
    with pytest.raises(SdcpError) as refusal:
        prepared(tokenizers["qwen"], **members)
    assert errors.refusal(refusal.value).param == param
