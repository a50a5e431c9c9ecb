"""The logprobs of an answer spell its text, whatever else the model wrote."""

import random

import pytest
import tokenizers

from sdcp.frontend.completion import Delta, Logprob
from sdcp.frontend.events import Reasoning, Text
from sdcp.models import TextStream, Tokenizer
from tests.frontend.chat.families import EOS, FAMILIES, Chat, save_tokenizer

WORDS = [" today.", "\n\nIt", "s.\n<tool_", "?</think>Ye"]


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Has tokens that run across the ends of an answer."""
    folder = save_tokenizer(tmp_path_factory.mktemp("wordy"), "text")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(WORDS)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder, FAMILIES["qwen3"].template)


def run(chat, tokens, size=1, align=True):
    """The shares and the events. It checks that each delta's shares spell its text."""
    parser, shares, events = chat.parser(), [], []
    stream, pieces = TextStream(chat.tokenizer, chat.prompt, chat.request.params.stop), []
    while len(pieces) < len(tokens) and not stream.stopped:
        pieces.append(stream.push(tokens[len(pieces)]))
    pieces[-1] += stream.flush()
    if align:
        parser.align()
    for at in range(0, len(pieces), size):
        some, ids = pieces[at : at + size], tokens[: len(pieces)][at : at + size]
        logprobs = [Logprob(token, -at - n, []) for n, token in enumerate(ids)]
        finish = "stop" if at + size >= len(pieces) else None
        events += (new := parser.parse(Delta("".join(some), ids, some, None, logprobs, finish)))
        assert not align or "".join(share.text for share in parser.scored) == joined(new, Text)
        shares += parser.scored
    assert all(share.logprob[:2] == (tokens[share.position], -share.position) for share in shares)
    return shares, events


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.mark.parametrize(
    ("said", "members", "texts"),
    [
        ("Hé", {}, ["H", "", "é"]),
        ("a today.b", {"stop": "y.b"}, ["a", " toda"]),
        ("a today.b", {"stop": "y.c"}, ["a", " today.", "b"]),
        ("aéb", {"stop": "é"}, ["a"]),
        ("<think>It</think> \n\nIt", {}, ["It"]),
        ("<think>Y?</think>Yes", {}, ["Ye", "s"]),
        ("Yes.\n" + FAMILIES["qwen3"].calls, {}, ["Y", "e", "s."]),
    ],
)
def test_each_token_has_its_own_share_of_the_answer(wordy, said, members, texts):
    tokens = [*wordy.encode(said), EOS]
    shares, _ = run(Chat(wordy, **members), tokens)
    assert [share.text for share in shares] == texts
    assert b"".join(share.data for share in shares) == "".join(texts).encode()
    assert all(share.data in wordy.token_bytes(tokens[share.position]) for share in shares)


@pytest.mark.parametrize("family", FAMILIES)
def test_shares_spell_any_output_however_it_is_grouped(tokenizer_of, family):
    how, rng, tokenizer = FAMILIES[family], random.Random(family), tokenizer_of(family)
    parts = [
        how.calls,
        how.calls[:30],
        how.thought % "So é",
        how.answer % " It é \n",
        "a",
        " ",
        "ü",
    ]
    chats = [Chat(tokenizer), Chat(tokenizer, tools=[], stop="ü "), Chat(tokenizer, inline=True)]
    for chat in chats * 3:
        tokens = [t for part in rng.choices(parts, k=4) for t in tokenizer.encode(part)]
        tokens.insert(rng.randrange(len(tokens)), rng.choice([0xC3, 0x80, 0x20]))
        tokens += rng.choice([[EOS], [0xE2], [0xE2, EOS]])
        (shares, events), (_, plain) = run(chat, tokens), run(chat, tokens, 7, align=False)
        assert all(joined(events, kind) == joined(plain, kind) for kind in (Text, Reasoning))
        spelt = b"".join(share.data for share in shares).decode(errors="replace")
        assert spelt == joined(plain, Text)
        assert shares == run(chat, tokens, 5)[0]
