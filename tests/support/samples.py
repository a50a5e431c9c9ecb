"""One message of every kind with every member present, and ways to spoil them."""

import copy

SESSION = bytes(range(16))
HASH = bytes(range(32))
SAMPLING = {"temperature_milli": 700, "top_k": 40, "top_p_milli": 950, "seed": 2**64 - 1}
OPTIONS = {
    "presence_milli": -500,
    "frequency_milli": 2000,
    "bias_tokens": [5, 6],
    "bias_milli": [-100_000, 7],
    "logprobs": 3,
    "prompt_logprobs": 2,
    "grammar": 'start: "yes"',
    "repetition_milli": 1100,
    "min_p_micro": 50_000,
    "min_tokens": 4,
    "bad_words": [[5]],  # pycddl checks only the start of an array of arrays
    "allowed_tokens": [5, 6, 7],
    "thinking": {
        "budget": 9,
        "opened": True,
        "open": "<think>",
        "close": "</think>",
        "start": [7],
        "end": [8],
    },
}
CONTRACT = {
    "target": HASH,
    "tokenizer": HASH,
    "drafters": [HASH],
    "rule": 192,
    "sampling": SAMPLING,
    "m_max": 64,
    "max_new": 256,
    "stop": [2],
    "low_rounds": 1,
    "low_ratio": 100,
    "fallback": [1, 2, 3, 5],
    "self_load": 100,
    "self_max": 16,
    "scope": SESSION,
}
POLICY = {"session": SESSION, "from_round": 9, "sampling": SAMPLING, "x_epoch": 1}
STATUS = {
    "instance": "drafter-é",
    "role": 1,
    "load": 100,
    "queue": 3,
    "accept_milli": 1000,
    "cache_mbps": 9000,
    "ttl_ms": 3000,
    "x_uri": "https://drafter.example",
    "x_name": "small",
    "x_model": HASH,
    "x_precision": "int8",
    "x_tokenizer": HASH,
    "x_vocab": 49152,
    "x_context": 8192,
    "x_rules": [1, 2, 192],
    "x_features": ["sparse"],
    "x_boot": b"boot",
    "x_draft_limit": 8,
    "x_sessions": 3,
    "x_draining": True,
    "x_trouble": "its engine is broken",
    "x_kv_milli": 250,
    "x_pass_us": 8000,
    "x_token_us": 40,
    "x_engine": "vllm 0.36.0",
    "x_device": "cuda",
    "x_adapters": [{"name": "sql", "model": HASH}],
    "x_head": {"name": "mtp", "model": HASH, "accept_milli": 700},
}
_HEAD = {"session": SESSION, "epoch": 1}
_PREFIX = {"round": 4, "committed": 11, "digest": HASH}
_REF = "https://cache.example/object"
PROPOSAL = _HEAD | {
    "round": 5,
    "drafter": "https://drafter.example",
    "base": 11,
    "base_digest": HASH,
    "tokens": [7, 300, 70_000],
    "q_rows": _REF,
    "draft_kv": _REF,
    "status": STATUS,
    "x_q_sha256": HASH,
    "x_q_sparse": b"rows",
}
VERDICT = {**_HEAD, **_PREFIX} | {
    "accepted": 1,
    "emitted": [7, 9],
    "action": 0,
    "m_cap": 8,
    "low": 0,
    "load": 50,
    "x_sampling": SAMPLING,
}
REFUSAL = {"status": 409, "problem": b"{}"}
OUTPUT = _HEAD | {
    "from": 9,
    "tokens": [7, 9],
    "final": True,
    "finish": 4,
    "x_digest": HASH,
    "x_origins": b"\0\1",
    "x_logprobs": [b"one", b"two"],
    "x_reason": "stop",
    "x_cached": 32,
    "x_kv": "https://cache.invalid/scopes/a/target_kv-1",
}
MESSAGES = {
    "contract": CONTRACT,
    "session-open": _HEAD
    | {
        "contract": CONTRACT,
        "prompt": [1, 2, 3],
        "prompt_kv": _REF,
        "commit_log": _REF,
        "resume": _PREFIX | {"committed_tokens": _REF, "target_kv": _REF},
        "x_router": "https://router.example",
        "x_features": ["sparse"],
        "x_policies": [POLICY],
        "x_self_decode": False,
        "x_no_head": True,
        "x_priority": -3,
        "x_options": OPTIONS,
    },
    "session-state": _HEAD | _PREFIX | {"state": 0, "x_vocab": 49152, "x_m_cap": 4, "x_state": 0},
    "assignment": {**_HEAD, **_PREFIX}
    | {
        "contract": CONTRACT,
        "verifier": "https://verifier.example",
        "drafter": "https://drafter.example",
        "prompt": _REF,
        "sampling": SAMPLING,
        "committed_tokens": _REF,
        "m_init": 4,
        "x_seq": 2,
        "x_priority": 5,
        "x_prediction": [7, 8, 9],
        "x_vocab": 49152,
        "x_features": ["sparse"],
        "x_options": OPTIONS,
    },
    "proposal": PROPOSAL,
    "verdict": VERDICT,
    "output": OUTPUT,
    "status": STATUS,
    "event": _HEAD
    | {"kind": 2, "committed": 11, "digest": HASH, "x_round": 4, "x_seq": 2, "x_reason": "idle"},
    "prompt-scores": {"from": 4096, "logprobs": [b"one", b"two"], "ranks": [1, 70_000]},
    "policy": POLICY,
    "record": _PREFIX
    | {
        "epoch": 1,
        "emitted": [7, 9],
        "x_action": 0,
        "x_ctl": [0, 1, 0, 8],
        "x_start": HASH,
        "x_precision": "int8",
        "x_owner": b"\xa0",
        "x_origins": b"\0\1",
        "x_logprobs": [b"one", b"two"],
    },
    "tokens": [0, 2**32],
    "refusal": REFUSAL,
    "proposals": [PROPOSAL],
    "replies": [VERDICT, REFUSAL],
    "outputs": [OUTPUT, OUTPUT],
}
ABSENT = object()


def paths(value, path=()):
    """The path of `value` and of everything inside it."""
    yield path
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(item, (*path, step))


def changed(value, path, new):
    """A copy of `value` with `new` at `path`, or with nothing there if `new` is ABSENT."""
    if not path:
        return new
    result = copy.copy(value)
    if len(path) > 1:
        result[path[0]] = changed(value[path[0]], path[1:], new)
    elif new is ABSENT:
        del result[path[0]]
    else:
        result[path[0]] = new
    return result
