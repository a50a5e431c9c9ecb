"""The session ticket and the resume note, against bytes that release a75c3f5 wrote.

The fixtures are never regenerated: routers of two releases read each other's sessions.
"""

import json
from pathlib import Path

import pytest

from sdcp.api.openai.note import ResumeNote
from sdcp.api.openai.schema import ChatBody, TextBody
from sdcp.frontend.chat.reader import Reading
from sdcp.protocol.codes import Action
from sdcp.router.owner_log import SessionSpec
from sdcp.router.request import Request, Speculation, Target

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENIZER, WEIGHTS, SCOPE = b"t" * 32, b"w" * 32, b"s" * 16
SAMPLING = {"temperature_milli": 700, "top_k": 40, "top_p_milli": 900, "seed": 2**63 + 1}
OPTIONS = {
    "presence_milli": -500,
    "frequency_milli": 250,
    "bias_tokens": [4, 9],
    "bias_milli": [-1000, 1500],
    "logprobs": 2,
    "grammar": 'start: "é"',
}
CONTRACT = {
    "target": WEIGHTS,
    "tokenizer": TOKENIZER,
    "rule": 1,
    "m_max": 6,
    "max_new": 99,
    "stop": [2, 7],
    "low_rounds": 3,
    "fallback": [1, 4],
}
OPTIONAL_TERMS = {
    "drafters": [b"d" * 32],
    "sampling": SAMPLING,
    "low_ratio": 200,
    "self_load": 80,
    "self_max": 64,
    "scope": SCOPE,
}
TICKETS = {
    "minimal": SessionSpec(Request(Target("toy", TOKENIZER, 320, 4096), [1]), CONTRACT),
    "full": SessionSpec(
        Request(
            target=Target("toy", TOKENIZER, 320, 4096, WEIGHTS),
            prompt=[1, 30, 300],
            max_tokens=99,
            stop_tokens=(2, 7),
            sampling=SAMPLING,
            options=OPTIONS,
            speculation=Speculation(("draft", "suffix"), 1, 6, (Action.REDUCE, Action.FAIL)),
            scope=SCOPE,
            note=b"note",
        ),
        CONTRACT | OPTIONAL_TERMS,
    ),
}

CREATED = 1_790_000_000
KEPT = {
    "model": "toy",
    "max_tokens": 99,
    "max_completion_tokens": 98,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "seed": 5,
    "stop": ["é", "\n"],
    "stop_token_ids": [7],
    "ignore_eos": True,
    "n": 2,
    "presence_penalty": -0.5,
    "frequency_penalty": 0.25,
    "stream": True,
    "stream_options": {"include_usage": True},
    "sdcp": {
        "drafters": ["draft", "suffix"],
        "rule": 1,
        "m_max": 6,
        "ladder": ["reduce", "fail"],
        "tokens": True,
        "resumable": True,
    },
}
DROPPED = {"logit_bias": {"4": -1}, "response_format": {"type": "json_object"}}
MINIMAL = {"stream": True, "sdcp": {"resumable": True}}
CHAT = KEPT | {
    "logprobs": True,
    "top_logprobs": 2,
    "tool_choice": {"type": "function", "function": {"name": "add"}},
    "parallel_tool_calls": False,
}


def chat(content, **function):
    tool = {"type": "function", "function": {"name": "add", "strict": True, **function}}
    return CHAT | {"messages": [{"role": "user", "content": content}], "tools": [tool]}


# The kind of body, what the client sent, what the note keeps of it, and the other choices.
NOTES = {
    "minimal": (TextBody, MINIMAL | {"prompt": "Hi"}, MINIMAL | {"prompt": ""}, []),
    "text": (
        TextBody,
        KEPT | DROPPED | {"prompt": ["Hi", [1, 2]], "logprobs": 2},
        KEPT | {"prompt": "", "logprobs": 2},
        ["session-1", "session-2", "session-3"],
    ),
    "chat": (
        ChatBody,
        chat("Hi", description="Adds.", parameters={"type": "object"}) | DROPPED,
        chat(""),
        ["session-1"],
    ),
}


@pytest.mark.parametrize("name", TICKETS)
def test_a_ticket_is_read_and_written_as_released(name):
    stored = (FIXTURES / f"ticket-v1-{name}.cbor").read_bytes()
    assert SessionSpec.decode(stored) == TICKETS[name]
    assert TICKETS[name].encode() == stored


@pytest.mark.parametrize("name", NOTES)
def test_a_resume_note_is_read_and_written_as_released(name):
    stored = (FIXTURES / f"resume-note-v1-{name}.json").read_bytes()
    kind, sent, kept, others = NOTES[name]
    note = ResumeNote.decode(stored)
    assert note.reading.inline if kind is ChatBody else note.reading is None
    assert note[:3] == (kind.parse(json.dumps(kept).encode()), CREATED, others)
    written = ResumeNote(kind.parse(json.dumps(sent).encode()), CREATED, others).encode()
    assert json.loads(written) == json.loads(stored)


def test_a_resume_note_keeps_how_the_output_is_read():
    stored = (FIXTURES / "resume-note-v1-reading.json").read_bytes()
    note = ResumeNote.decode(stored)
    assert note.reading == Reading({"add": {"a": ["number"]}}, parallel=False, inline=False)
    assert note.encode() == stored
