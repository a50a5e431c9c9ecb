"""Masks, and the distribution that each rule gives under them."""

import itertools
import json
import struct
import threading
import time
from collections import Counter

import numpy as np
import pytest
import tokenizers
from scipy.stats import chisquare

from sdcp._native.sampling import DraftRows
from sdcp.grammar import constraint as constraint_module
from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.grammar.constraint import Constraint, GrammarFailed
from sdcp.grammar.schemas import json_part
from sdcp.models import Tokenizer
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.judge import Judge
from tests.support.json_toy import VOCAB, scorer
from tests.support.schemas import SCHEMAS

END = 0
SAMPLES = 600
PROMPT = [5, 6, 7]


def logits_of(model, output, proposed):
    ends = range(len(proposed) + 1)
    return np.stack([model.logits([*PROMPT, *output, *proposed[:end]]) for end in ends])


@pytest.mark.parametrize(
    ("rule", "round_cpu_s"),
    [(2, 10.0), pytest.param(2, -1.0, marks=pytest.mark.full), (192, 10.0)],
    ids=["2", "2 cut short", "192"],
)
def test_output_has_the_constrained_distribution(
    grammar_tokenizer, tokenizer, monkeypatch, rule, round_cpu_s
):
    """The drafter ignores the grammar. The reference masks by hand, then cuts to the top two."""
    monkeypatch.setattr(constraint_module, "_ROUND_CPU_S", round_cpu_s)
    one, two, three, x, y, z = (tokenizer.encode(text)[0] for text in "123XYZ")
    choices = [[one, two, three], [x, y, z]]
    model, profile = scorer(), {"temperature_milli": 3000, "top_k": 2}
    expected = {(): 1.0}
    for allowed in choices:
        for before in list(expected):
            logits = model.logits([*PROMPT, *before])
            best = sorted(allowed, key=lambda token: -logits[token])[:2]
            weights, chance = np.exp(logits[best].astype(float) / 3), expected.pop(before)
            for token, share in zip(best, weights / weights.sum(), strict=True):
                expected[(*before, token)] = chance * share

    guesses = sorted([one, two, three, x, y, z, END, VOCAB - 1])
    q_row = struct.pack("<I8I8f", 8, *guesses, *[1 / 8] * 8)
    random, seen, accepted = np.random.default_rng(0), Counter(), 0
    for seed in range(SAMPLES):
        sampling = {**profile, "seed": seed}
        contract = {"rule": rule, "max_new": 8, "stop": [END], "sampling": sampling}
        grammar = grammar_tokenizer.constrain("start: /[123][XYZ]/", [END], VOCAB)
        judge, output = (
            Judge(bytes(16), contract, PROMPT, [], ProcessorChain({}, PROMPT, grammar)),
            [],
        )
        for number in itertools.count(1):
            proposed = random.choice(guesses, 2).tolist()
            rows = DraftRows.sparse(2 * q_row, proposed, VOCAB) if rule == 2 else None
            logits = logits_of(model, output, proposed)
            outcome = judge.judge(logits, number, proposed, rows, sampling)
            assert outcome.emitted[: outcome.accepted] == proposed[: outcome.accepted]
            output += outcome.emitted
            accepted += outcome.accepted
            if output[-1] == END:
                break
        seen[tuple(output[:-1])] += 1
    assert seen.keys() == expected.keys()
    assert (
        chisquare([seen[key] for key in expected], [SAMPLES * p for p in expected.values()])[1]
        > 1e-3
    )
    assert accepted > 40


@pytest.mark.parametrize("name", ["records", "emoji", "linked list", "mixed enum", "fraction"])
def test_a_mask_depends_on_the_tokens_and_not_on_the_way_to_them(grammar_tokenizer, name):
    grammar, random = f"start: {json_part(SCHEMAS[name])}", np.random.default_rng(1)
    wanderer, output = grammar_tokenizer.constrain(grammar, [END], VOCAB), []
    while END not in output and len(output) < 40:
        guess = []
        while len(guess) < 4 and END not in guess:
            guess.append(int(random.choice(np.flatnonzero(wanderer.allowed(output, guess)))))
        fresh = grammar_tokenizer.constrain(grammar, [END], VOCAB, output).allowed(output, ())
        assert (wanderer.allowed(output, ()) == fresh).all()
        assert not fresh[1:3].any() and not fresh[grammar_tokenizer.size :].any()
        output.append(int(random.choice(np.flatnonzero(fresh))))


def test_a_failure_at_a_proposed_token_only_shortens_the_round(
    grammar_tokenizer, tokenizer, monkeypatch
):
    one, two = (tokenizer.encode(text)[0] for text in "12")
    constraint, compute = (
        grammar_tokenizer.constrain("start: /[12]+/", [END], VOCAB),
        Constraint._compute,
    )

    def fail_after_two(self, matcher):
        if two in self._tentative:
            matcher.consume_token(1)  # leaves it broken for good
        return compute(self, matcher)

    monkeypatch.setattr(Constraint, "_compute", fail_after_two)
    assert constraint.mask(np.zeros((4, VOCAB), np.float32), [], [one, two, one]) == 2
    assert constraint.mask(rows := np.zeros((2, VOCAB), np.float32), [one], [one]) == 2
    assert np.flatnonzero(rows[1] == 0).tolist() == [END, one, two]


def test_a_mask_that_takes_too_long_fails_its_session(grammar_tokenizer, monkeypatch):
    monkeypatch.setattr(constraint_module, "_MASK_CPU_S", 0.002)
    with pytest.raises(GrammarFailed, match="mask took over"):
        grammar_tokenizer.constrain("start: /(a{200}){200}/", [END], VOCAB)


def test_a_grammar_that_reaches_a_limit_of_llguidance_says_so(grammar_tokenizer, tokenizer):
    nulls = {"type": "array", "items": {"type": "null"}, "minItems": 10**8}
    constraint = grammar_tokenizer.constrain(f"start: /[12]/ {json_part(nulls)}", [END], VOCAB)
    output = tokenizer.encode("1")
    with pytest.raises(GrammarFailed, match=r"Too many items|mask took over"):
        for _ in range(3):
            output.append(int(constraint.allowed(output, ()).argmax()))


def test_python_runs_while_a_grammar_compiles(grammar_tokenizer):
    """By the compiling thread's own CPU clock, which a busy machine does not advance."""
    grammar = "start: " + json_part({"type": "string", "pattern": r"\p{L}" * 5000})
    done, leave = threading.Event(), threading.Event()

    def compile_it():
        grammar_tokenizer.constrain(grammar, [END], VOCAB)
        done.set()
        leave.wait()

    (thread := threading.Thread(target=compile_it)).start()
    clock, readings = time.pthread_getcpuclockid(thread.ident), []
    while not done.wait(0.0005) and thread.is_alive():
        readings.append(time.clock_gettime(clock))
    total = time.clock_gettime(clock)
    leave.set()
    assert any(0.25 * total < reading < 0.75 * total for reading in readings)


def test_forced_text_gets_no_space_from_a_tokenizer_that_prefixes_one(tmp_path):
    pieces = ["</s>", "\u2581", "\n", '"', "a", "b", "ab", "\u2581ab", '\u2581"']
    merges = [("a", "b"), ("\u2581", "ab"), ("\u2581", '"')]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    grammar, output = "start: " + json_part({"const": "ab ab"}), []
    constraint = GrammarTokenizer(Tokenizer.load(tmp_path)).constrain(grammar, [END], len(pieces))
    while END not in output:
        (token,) = np.flatnonzero(constraint.allowed(output, ())).tolist()
        output.append(token)
    assert [pieces[token] for token in output] == ['"', "ab", "\u2581ab", '"', "</s>"]


@pytest.mark.full
def test_a_replay_that_needs_more_than_one_masks_fuel_succeeds(tokenizer, grammar_tokenizer):
    words = {"type": "string", "maxLength": 500, "pattern": r"^(?:\S+\s+){0,49}\S+$"}
    output = tokenizer.encode(json.dumps("lorem ipsum " * 24 + "x"), special=False)
    constraint = grammar_tokenizer.constrain(f"start: {json_part(words)}", [0], VOCAB, output)
    assert constraint.allowed(output, ())[0]
