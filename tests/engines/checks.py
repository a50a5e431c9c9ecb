"""Holds what a running `sdcp serve` answers against transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from tests.support import reference
from tests.support.processors import processed_logits
from tests.support.tiny_models import EOS, assert_greedy, reference_logits

_RANDOM = np.random.default_rng(5)
LONG, SHORT, OTHER = (_RANDOM.integers(256, size=size).tolist() for size in (70, 9, 30))
SEEDED = {"temperature": 0.8, "top_p": 0.95, "seed": 42}


class Differs(AssertionError):
    """An output, or the logits behind it, are not those of transformers."""


def ask(api, prompt, max_tokens=12, sdcp=(), **body):
    """The answer's one choice, with its `ids` and its `usage`."""
    extras = {"tokens": True, **dict(sdcp)}
    body = {"temperature": 0, "prompt": prompt, "max_tokens": max_tokens, "sdcp": extras} | body
    reply = api.complete(**body)
    (choice,) = reply["choices"]
    ids = [token["id"] for token in choice["sdcp"]["tokens"]]
    return choice | {"ids": ids, "usage": reply["usage"]}


def metric(api, name):
    """The sum over all instances."""
    lines = api.http.get("/metrics").text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith((f"{name} ", f"{name}{{")))


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def rows_for(folder, prompt, ids):
    return reference_logits(folder, [*prompt, *ids[:-1]])[len(prompt) - 1 :]


def check_logprobs(folder, prompt, choice, tolerance):
    rows, ids = rows_for(folder, prompt, choice["ids"]), choice["ids"]
    wanted = log_softmax(rows, axis=1)[np.arange(len(ids)), ids]
    if (error := np.abs(wanted - choice["logprobs"]["token_logprobs"]).max()) > tolerance:
        raise Differs(f"a log probability is off by {error:.4f}")


def check_prompt_logprobs(api, folder, prompt=LONG, tolerance=2e-3, max_tokens=0, **body):
    choice = ask(api, prompt, max_tokens, echo=True, logprobs=0, **body)
    rows = log_softmax(reference_logits(folder, prompt[:-1]), axis=1)
    wanted, given = rows[np.arange(len(rows)), prompt[1:]], choice["logprobs"]["token_logprobs"]
    if (error := np.abs(wanted - given[1 : len(prompt)]).max()) > tolerance:
        raise Differs(f"a log probability of the prompt is off by {error:.4f}")


def check_rules(api, folder, tolerance=2e-3, **body):
    """Sends requests under every rule at once, and returns their choices. Some need whole rows."""
    with_rows = [
        (LONG, {}),
        ([7], {}),
        (SHORT, SEEDED),
        (OTHER, {"temperature": 1.0, "sdcp": {"rule": 2}}),
    ]
    asked = [(p, fields | {"logprobs": 0}) for p, fields in with_rows] + [
        (OTHER, {}),
        (SHORT, SEEDED),
    ]
    choices = together(*(lambda p=p, f=f: ask(api, p, **(body | f)) for p, f in asked))
    assert [choice["sdcp"]["rule"] for choice in choices] == [1, 1, 192, 2, 1, 192]
    for (prompt, _), choice in zip(with_rows, choices, strict=False):
        check_logprobs(folder, prompt, choice, tolerance)
    if tolerance < 0.01:  # else rounding may well change a token
        for (prompt, fields), choice in zip(asked, choices, strict=True):
            if "temperature" not in fields:
                assert_greedy(folder, prompt, choice["ids"])
            elif "seed" in fields:
                assert choice["ids"] == _coupled(folder, prompt, choice["ids"])
    return choices


def check_rollback(api, folder, **options):
    """As `check_rules`, and sees that rounds had both accepted and rejected tokens."""
    counts = [choice["sdcp"] for choice in check_rules(api, folder, **options)]
    assert 0 < sum(c["accepted"] for c in counts) < sum(c["drafted"] for c in counts)


def check_parameters(api, folder):
    """Seeded output under all the parameters at once is that of transformers' processors."""
    asked = {"temperature": 1.5, "min_p": 0.1, "repetition_penalty": 1.5, "min_tokens": 12}
    asked["allowed_token_ids"] = [*range(60, 200), EOS]
    stop, letters = [EOS, *range(150, 200)], "abcdefghijklm"
    ids = ask(api, OTHER, seed=3, stop_token_ids=stop, bad_words=[*letters], **asked)["ids"]
    rows = processed_logits(
        folder, OTHER, ids, stop, bad_words=[[ord(c)] for c in letters], **asked
    )
    key, probs = reference.coupled_key(3, OTHER), softmax(rows.astype(float), axis=1)
    assert ids == [reference.coupled_token(probs[at], key, at) for at in range(12)]


def check_fails_when_broken(api, folder, fault, kind, tolerance=2e-3, **body):
    """The control: with rollback broken on purpose, the comparison must fail."""
    fault.write_text(kind)
    with pytest.raises(Differs):
        check_logprobs(folder, SHORT[::-1], ask(api, SHORT[::-1], logprobs=0, **body), tolerance)


def check_adapters(api, merged, tolerance=2e-3):
    """Each served model, asked at the same time, answers as its `merged` checkpoint does."""
    listed = {model["id"] for model in api.http.get("/v1/models").json()["data"]}
    assert listed == set(merged)
    for _ in range(2):  # the second time, each could find the others' KV of this prompt
        calls = (lambda name=name: ask(api, LONG, model=name, logprobs=0) for name in merged)
        choices = together(*calls)
        for folder, choice in zip(merged.values(), choices, strict=True):
            check_logprobs(folder, LONG, choice, tolerance)
    assert len({tuple(choice["ids"]) for choice in choices}) == len(merged)
    assert all(choice["usage"]["prompt_tokens_details"]["cached_tokens"] for choice in choices)
    scoring = partial(check_prompt_logprobs, api, tolerance=tolerance)
    together(*(partial(scoring, folder, model=name) for name, folder in merged.items()))


def _coupled(folder, prompt, ids):
    key = reference.coupled_key(SEEDED["seed"], prompt)
    return [
        reference.coupled_token(reference.distribution(row, 800, 0, 950), key, index)
        for index, row in enumerate(rows_for(folder, prompt, ids))
    ]
