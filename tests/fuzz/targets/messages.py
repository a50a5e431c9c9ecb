"""CBOR messages and problem documents. The first byte picks the kind."""

import contextlib
import io

import cbor2

from sdcp._native import wire
from sdcp.protocol.problems import Kind, Problem
from tests.support.samples import MESSAGES

KINDS = ["problem", *sorted(MESSAGES)]
_UNKNOWN = {"x_new": [1.5, None, {-1: cbor2.CBORTag(999, b"")}]}


def seeds():
    for kind, message in MESSAGES.items():
        pick = bytes([KINDS.index(kind)])
        yield pick + wire.encode(message)
        yield pick + cbor2.dumps(message, indefinite_containers=True)
        if isinstance(message, dict):
            yield pick + cbor2.dumps(message | _UNKNOWN)
    state = MESSAGES["session-state"]
    for what in (*Kind, 503):
        yield b"\0" + Problem(what, "why", state=state, m_cap=2).document()
    yield b"\0" + cbor2.dumps({"detail": "why", "session_state": state, "x_m_cap": 2})


@contextlib.contextmanager
def target(_folder):
    yield lambda data: check(KINDS[data[0] % len(KINDS)], data[1:])


def check(kind, data):
    if kind == "problem":
        return check_problem(data)
    try:
        ours = wire.decode(kind, data)
    except wire.DecodeError:
        return False
    encoded = wire.encode(ours)
    assert encoded == cbor2.dumps(ours, canonical=True)
    assert wire.decode(kind, encoded) == ours
    assert wire.decode_sequence(kind, data + encoded) == [ours, ours]
    stream = io.BytesIO(data)
    try:
        theirs = cbor2.load(stream)
    except cbor2.CBORDecodeError:
        # cbor2 also judges what tags mean, and we skip an unknown member without doing so.
        assert len(encoded) < len(data)
        return True
    assert not stream.read(1)
    assert_part_of(ours, theirs)
    return True


def assert_part_of(ours, theirs):
    """Equal, but for the unknown members that we drop."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        for key, value in ours.items():
            assert_part_of(value, theirs[key])
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_part_of(*pair)
    else:
        assert ours == theirs


def check_problem(data):
    """Any refusal can be read, and what was read is fit to put in a message of our own."""
    problem = Problem.parse(409, data)
    assert 0 < len(problem.detail) <= 500
    if problem.state is not None:
        state = problem.state | {"session": bytes(16), "digest": bytes(32)}
        assert wire.decode("session-state", wire.encode(state)) == state
    if problem.m_cap is not None:
        wire.decode("tokens", wire.encode([problem.m_cap]))
    wire.encode(problem.detail)
    return problem.state is not None
