"""Plain HTTP calls of the two completion routes."""

import json

HI = [{"role": "user", "content": "Hi"}]
LETTERS = {"allowed_token_ids": [*b"abcd"]}


async def post(api, path="", **members):
    """A body with `prompt` goes to the text route. The default is greedy and short."""
    text = "prompt" in members
    body = {"temperature": 0, "max_tokens": 6} | ({} if text else {"messages": HI}) | members
    path = f"/v1/{'' if text else 'chat/'}completions{path}"
    headers = {"content-type": "application/json"}
    return await api.http.post(path, content=json.dumps(body), headers=headers)


async def reply(api, **members):
    response = await post(api, **members)
    assert response.status_code == 200, response.text
    return response.json()


def events_of(response):
    """The id and the chunk of each event."""
    assert response.text.endswith("data: [DONE]\n\n"), response.text
    blocks = (block.partition("data: ") for block in response.text.split("\n\n")[:-2])
    return [(head[4:-1], json.loads(data)) for head, _, data in blocks if data]


def joined(chunks):
    """Each choice's text, token ids, logprobs and finish reasons, as a client joins them."""
    whole = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            parts = {
                "text": choice.get("text") or message.get("content"),
                "finish": choice["finish_reason"],
                "token_ids": choice.get("token_ids"),
                "prompt": choice.get("prompt_token_ids") or chunk.get("prompt_token_ids"),
            }
            for name, part in (parts | (choice["logprobs"] or {})).items():
                if part:
                    mine = whole.setdefault(choice["index"], {})
                    mine[name] = mine[name] + part if name in mine else part
    return whole


async def check_stream(api, **members):
    """A stream, resumed after any event or never, joins to the whole reply. Returns that."""
    whole = joined([await reply(api, **members)])
    response = await post(api, **members, stream=True, sdcp={"resumable": True})
    ids, chunks = zip(*events_of(response), strict=True)
    assert joined(chunks) == whole
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        if choice["finish_reason"]:
            assert set(*joined([{"choices": [choice]}]).values()) == {"finish"}
    url = f"/sdcp/requests/{chunks[0]['id']}/stream"
    for cut, event_id in enumerate(("", *ids)):
        rest = events_of(await api.http.get(url, headers={"last-event-id": event_id}))
        assert joined([*chunks[:cut], *(chunk for _, chunk in rest)]) == whole
    return whole
