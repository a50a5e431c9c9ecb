"""What the clients of vLLM and llama-server send, on the toy model."""

import json
import re

import pytest

from sdcp.api.openai.note import ResumeNote
from sdcp.api.openai.schema import ChatBody, TextBody
from tests.api.openai.calls import HI, LETTERS, check_stream, events_of, joined, post, reply

pytestmark = pytest.mark.asyncio(loop_scope="module")

START, EOS = 257, 256
SCHEMA = {"enum": [7]}


def parsed(kind=ChatBody, **members):
    given = {"messages": HI} if kind is ChatBody else {"prompt": "a"}
    return kind.parse(json.dumps(given | members).encode())


async def text_of(api, **members):
    return joined([await reply(api, **members)])[0].get("text", "")


@pytest.mark.parametrize(
    ("members", "pattern"),
    [
        ({"guided_choice": ["a.*", '\x7f"é']}, 'a\\.\\*|\x7f"é'),
        ({"structured_outputs": {"choice": [""]}}, ""),
        ({"guided_regex": r"^\d{2}/x$", "prompt": "a"}, r"\d\d/x"),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, "7"),
        ({"json_schema": SCHEMA, "grammar": "", "response_format": {"type": "text"}}, "7"),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
        ({"grammar": '\ufeffroot ::= "x" d d\r\nd ::= [0-9]\r\n'}, r"x\d\d"),
        ({"guided_grammar": 'start: "x" D\nD: /[0-9]/'}, r"x\d"),
    ],
)
async def test_each_kind_of_constraint_is_enforced(toy_api, members, pattern):
    assert re.fullmatch(pattern, await text_of(toy_api, **members), re.DOTALL)


@pytest.mark.parametrize(
    ("param", "members"),
    [
        ("guided_regex", {"guided_regex": "("}),
        ("guided_regex", {"guided_regex": "a\\"}),
        ("guided_choice", {"guided_choice": []}),
        ("guided_choice", {"guided_choice": ["\ud800"]}),
        ("guided_json", {"guided_json": "{"}),
        ("guided_json", {"guided_json": {"type": "colour"}}),
        ("grammar", {"grammar": "root ::= missing"}),
        ("grammar", {"grammar": 'root ::= "a"\n' * 1025}),
        ("structured_outputs", {"structured_outputs": {}}),
        ("structured_outputs.grammar", {"structured_outputs": {"grammar": 'start: "a" }'}}),
        ("structured_outputs.choice", {"structured_outputs": {"choice": ["a"], "regex": "a"}}),
        ("guided_regex", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        ("cache_salt", {"cache_salt": "\ud800"}),
        ("suffix", {"prompt": "a", "suffix": "b"}),
    ],
)
async def test_an_error_names_the_member_that_was_sent(toy_api, param, members):
    response = await post(toy_api, **members)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("members", [{"prompt": ["a", "bc"], "max_tokens": 2}, {}])
async def test_token_ids_come_back(toy_api, members):
    whole = await check_stream(toy_api, **members, **LETTERS, return_token_ids=True)
    assert all(bytes(each["token_ids"]).decode() == each["text"] for each in whole.values())
    chat = [START, *b"user\nHi", EOS, START, *b"assistant\n"]
    assert [each["prompt"] for each in whole.values()] == ([[97], [98, 99]] if members else [chat])


@pytest.mark.parametrize("members", [{"prompt": "a", "logprobs": 0}, {"logprobs": True}])
async def test_special_tokens_can_be_shown(toy_api, members):
    members = members | {"allowed_token_ids": [START], "max_tokens": 2}
    assert await text_of(toy_api, **members) == ""
    [whole] = (await check_stream(toy_api, **members, skip_special_tokens=False)).values()
    assert whole["text"] == "<|start|>" * 2
    if "prompt" in members:
        assert whole["text_offset"] == [0, 9]
    else:
        assert [entry["token"] for entry in whole["content"]] == ["<|start|>"] * 2


async def test_chat_logprobs_end_where_the_text_does(toy_api):
    members = {"guided_choice": ["aébcd"], "logprobs": True, "max_tokens": 9}
    keep = {"include_stop_str_in_output": True}
    for more, text in (({}, "aébcd"), ({"stop": "bc"}, "aé"), ({"stop": "bc"} | keep, "aébc")):
        [whole] = (await check_stream(toy_api, **members, **more)).values()
        assert whole["text"] == text == "".join(entry["token"] for entry in whole["content"])
        assert [entry["bytes"] for entry in whole["content"]] == [[b] for b in text.encode()]
    assert (await reply(toy_api, **members))["choices"][0]["logprobs"]["refusal"] is None


async def test_text_that_only_the_end_releases_is_sent_once(toy_api):
    whole = await check_stream(toy_api, prompt="a", guided_choice=["ab"], stop="bc")
    assert whole[0]["text"] == "ab"


async def test_a_stop_token_can_keep_its_text(toy_api):
    members = {"prompt": "a", "allowed_token_ids": [98], "stop_token_ids": [98]}
    assert await text_of(toy_api, **members) == ""
    assert await text_of(toy_api, **members, include_stop_str_in_output=True) == "b"


async def test_a_prompt_is_truncated_to_the_context(toy_api):
    answer = await reply(toy_api, prompt="a" * 600, truncate_prompt_tokens=-1)
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (511, 1)


async def test_every_event_can_have_the_usage(toy_api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = await post(toy_api, **LETTERS, stream=True, stream_options=options)
    chunks = [chunk for _, chunk in events_of(response)]
    for count, chunk in enumerate(chunks, 1):
        text = joined(chunks[:count]).get(0, {}).get("text", "")
        assert chunk["usage"]["completion_tokens"] == len(text)
        assert chunk["usage"]["total_tokens"] == 20 + len(text)


async def test_a_prediction_is_only_a_hint(toy_api, monkeypatch):
    seen, router = [], toy_api.cluster.router
    generate = router.generate
    monkeypatch.setattr(router, "generate", lambda r: seen.append(r.prediction) or generate(r))
    parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
    for content in ("ab", parts, "\ud800", 5, [1, 2], "c" * 300_000):
        await reply(toy_api, prediction={"type": "content", "content": content})
    await reply(toy_api, prompt="a", prediction=7)
    context = toy_api.cluster.model.target.context
    assert [*map(bytes, seen)] == [b"ab", b"ab", b"?", b"", b"", b"c" * context, b""]


async def test_whole_floats_are_integers_and_minus_one_is_no_limit():
    names = ("top_k", "seed", "n", "min_tokens", "max_tokens", "priority", "top_logprobs")
    floats = dict.fromkeys(names, 2.0) | {"stop_token_ids": [3.0], "sdcp": {"m_max": 4.0}}
    body = parsed(**floats, logprobs=True, verbosity="low", thinking_token_budget=1.0)
    assert ".0" not in json.dumps(body.without_prompts())
    assert (body.request().params.top_k, body.request().n) == (2, 2)
    assert parsed(TextBody, prompt=[[1.0], "a"]).prompt == [[1], "a"]
    assert parsed(TextBody, max_tokens=-1).request().params.max_tokens is None


async def test_history_is_read_as_other_servers_wrote_it():
    history = [
        {"role": "assistant", "content": None, "refusal": "No.", "id": "m"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "thinking_blocks": [{"thinking": "Hm", "signature": "s"}]},
        {"role": "assistant", "content": "", "reasoning_details": [{"text": "Hm"}, {"data": "x"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": None},
    ]
    [chat] = parsed(messages=history).request().prompts
    *said, call, result = chat.messages
    assert [(m.content, m.reasoning_content) for m in said] == [("No.", None)] * 2 + [
        ("", "Hm")
    ] * 2
    assert (result.role, result.tool_call_id) == ("tool", call.tool_calls[0].id)


async def test_a_resume_note_has_no_large_member():
    large = {"prediction": {"content": "LARGE"}, "cache_salt": "LARGE", "suffix": "LARGE"}
    for constraint in ({"guided_choice": ["LARGE"]}, {"structured_outputs": {"regex": "LARGE"}}):
        assert b"LARGE" not in ResumeNote(parsed(TextBody, **large, **constraint), 0, []).encode()
