"""The routes that show a prompt's tokens or text."""

import pytest

from tests.api.openai.calls import HI, post, reply
from tests.frontend.chat.families import TOOLS

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def call(api, path, **body):
    return (await api.http.post(path, json=body)).json()


async def test_a_text_becomes_tokens_and_text_again(toy_api):
    found = await call(toy_api, "/tokenize", prompt="a <|end|>", return_token_strs=True)
    assert found == {
        "count": 3,
        "max_model_len": 512,
        "tokens": [97, 32, 256],
        "token_strs": ["a", "Ġ", "<|end|>"],
    }
    text = await call(toy_api, "/detokenize", tokens=found["tokens"])
    assert text == {"prompt": "a <|end|>", "content": "a <|end|>"}
    for size in (0, 5000):
        assert (await call(toy_api, "/tokenize", prompt="a" * size))["count"] == size
    pieces = (await call(toy_api, "/tokenize", content="aé", with_pieces=True))["tokens"]
    assert pieces[:2] == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}]
    assert (await toy_api.http.get("/tokenizer_info")).json()["eos_token"] == "<|end|>"


@pytest.mark.parametrize("members", [{}, {"tools": TOOLS[1:]}, {"continue_final_message": True}])
async def test_all_routes_show_the_prompt_that_a_chat_gets(toy_api, members):
    tokens = (await call(toy_api, "/tokenize", messages=HI, **members))["tokens"]
    assert (await reply(toy_api, **members, return_token_ids=True))["prompt_token_ids"] == tokens
    assert (await post(toy_api, "/render", **members)).json()["token_ids"] == tokens
    text = (await call(toy_api, "/apply-template", messages=HI, **members))["prompt"]
    assert text == (await call(toy_api, "/detokenize", tokens=tokens))["prompt"]


async def test_each_text_is_rendered_with_its_sampling(toy_api):
    rendered = (await post(toy_api, "/render", prompt=["a", "bc"], top_k=3)).json()
    assert [each["token_ids"] for each in rendered] == [[97], [98, 99]]
    assert rendered[0]["sampling_params"].items() >= {"top_k": 3, "max_tokens": 6}.items()


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
)
async def test_a_bad_body_is_refused_by_name(toy_api, path, body, param):
    assert (await call(toy_api, path, **body))["error"]["param"] == param
