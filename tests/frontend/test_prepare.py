"""Neutral requests through the preparer, with no API and no cluster."""

import threading
from types import SimpleNamespace

import pytest

from sdcp.frontend.completion import ServedModel
from sdcp.frontend.params import BadParameter, Params
from sdcp.frontend.prepare import Preparer, UnknownModel
from sdcp.frontend.prompts import PromptTooLong
from sdcp.frontend.request import Conversation, Message, Request, Tool, ToolCall, ToolChoice
from sdcp.router.request import Target

CONTEXT = 2000
QUESTION = Conversation([Message("user", "Rain?")])
ADD = Tool("add", "Adds.", {"properties": {"a": {"const": 7}}, "required": ["a"]})
ANSWER = {"type": "json_schema", "json_schema": {"schema": {"const": "a: b"}}}


@pytest.fixture(scope="module")
def tokenizer(tokenizer_of):
    return tokenizer_of("smollm2", "text")


@pytest.fixture
def preparer(tokenizer):
    registry = SimpleNamespace(context=lambda target, _: target.context)
    router = SimpleNamespace(registry=registry, host=SimpleNamespace(now=float))
    targets = [Target(name, tokenizer.digest, tokenizer.size, CONTEXT) for name in ("one", "two")]
    preparer = Preparer(router, [ServedModel(target, tokenizer) for target in targets], 4)
    yield preparer
    preparer.close()


@pytest.fixture
def prepare(preparer):
    def prepare(*prompts, params=None, **fields):
        return preparer.prepare(lambda: Request(prompts, params or Params(), **fields))

    return prepare


async def test_text_tokens_and_conversations_all_become_tokens(prepare, tokenizer):
    chat = tokenizer.encode_chat([{"role": "user", "content": "Rain?"}])
    prepared = await prepare("Hi", [4, 5], QUESTION)
    assert prepared.prompts == [tokenizer.encode("Hi"), [4, 5], chat]


async def test_the_model_is_the_one_named_or_else_the_first(prepare):
    assert (await prepare("Hi")).model.target.name == "one"
    assert (await prepare("Hi", model="two")).model.target.name == "two"
    with pytest.raises(UnknownModel, match="this server has: one, two"):
        await prepare("Hi", model="three")


async def test_a_result_is_spelt_out_for_a_template_without_tools_unless_it_is_a_mapping(
    prepare, tokenizer
):
    typed = Conversation([Message("tool", "8", tool_call_id="1")])
    plain = [{"role": "tool", "content": "8"}]
    spelt, verbatim = (await prepare(typed, Conversation(plain))).prompts
    assert "<tool_response>\n8\n" in tokenizer.decode(spelt)
    assert verbatim == tokenizer.encode_chat(plain)


async def test_tools_are_described_and_only_a_required_call_is_enforced(prepare, tokenizer):
    free = await prepare(QUESTION, tools=[ADD])
    assert "Adds." in tokenizer.decode(free.prompts[0]) and free.params.constraint is None
    bound = await prepare(QUESTION, tools=[ADD], tool_choice=ToolChoice("required"))
    assert bound.prompts == free.prompts and '"const":7' in bound.params.constraint


async def test_the_schema_of_an_answer_joins_the_grammar_of_the_tools(prepare):
    prepared = await prepare(QUESTION, params=Params(response_format=ANSWER), tools=[ADD])
    assert ' %json {"const":"a: b",' in prepared.params.constraint


@pytest.mark.parametrize(
    ("param", "prompts", "fields"),
    [
        ("prompt", ["Hi", ""], {}),
        ("prompt", [[]], {}),
        ("n", ["a", "b"], {"n": 3}),
        ("grammar", ["Hi"], {"params": Params(grammar="start: (")}),
        ("grammar", [QUESTION], {"params": Params(grammar='start: "a"'), "tools": [ADD]}),
        ("tools", [QUESTION], {"tools": [ADD, ADD]}),
        ("tool_choice", [QUESTION], {"tool_choice": ToolChoice("required")}),
        ("tools[1].parameters", [QUESTION], {"tools": [ADD, Tool("f", "", {"not": {}}, True)]}),
    ],
)
async def test_a_mistake_is_named(prepare, param, prompts, fields):
    with pytest.raises(BadParameter) as refusal:
        await prepare(*prompts, **fields)
    assert refusal.value.param == param


async def test_a_prompt_must_leave_room_for_one_token(prepare):
    assert (await prepare([1] * (CONTEXT - 1))).prompts
    with pytest.raises(PromptTooLong, match=f"it has {CONTEXT} tokens") as refusal:
        await prepare([1] * CONTEXT)
    assert refusal.value.param == "prompt"


@pytest.mark.parametrize("field", ["id", "name", "arguments"])
async def test_an_earlier_call_is_measured_before_the_prompt_is_tokenized(prepare, field):
    call = ToolCall("1", "f", "{}")._replace(**{field: "f" * 300_000})
    with pytest.raises(PromptTooLong, match=f"over {CONTEXT} tokens") as refusal:
        await prepare(Conversation([Message("assistant", "", tool_calls=[call])]))
    assert refusal.value.param == "messages"


@pytest.mark.parametrize(("size_bytes", "inline"), [(100, True), (100_000, False)])
async def test_only_a_small_request_is_decoded_on_the_event_loop(preparer, size_bytes, inline):
    threads = []

    def decode():
        threads.append(threading.current_thread())
        return Request(["Hi"], Params())

    await preparer.prepare(decode, size_bytes)
    assert [thread is threading.current_thread() for thread in threads] == [inline]
