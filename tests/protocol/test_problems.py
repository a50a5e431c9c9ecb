import json

import cbor2
import pytest

from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url, parse_session

STATE = {"session": bytes(16), "epoch": 1, "round": 2, "committed": 3, "digest": b"\xfb" * 32}


def test_7_every_type_has_its_uri_and_status():
    documents = [json.loads(Problem(kind, "why").document()) for kind in Kind]
    assert {
        d["type"].removeprefix("https://iana.org/assignments/sdcp#sdcp-"): d["status"]
        for d in documents
    } == {
        "stale-epoch": 409,
        "stale-base": 409,
        "q-unavailable": 409,
        "bad-contract": 422,
        "limit": 422,
        "session-closed": 410,
        "bad-proposal": 422,
        "not-assigned": 403,
    }


def test_7_the_state_of_stale_base_is_read_from_json_and_from_cbor():
    document = Problem(Kind.STALE_BASE, "why", state=STATE).document()
    as_cbor = cbor2.dumps(json.loads(document) | {"session_state": STATE})
    for body in (document, as_cbor):
        problem = Problem.parse(409, body)
        assert (problem.kind, problem.state) == (Kind.STALE_BASE, STATE)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"type": []}', b"<html>", b"\x81" * 9999]
)
@pytest.mark.parametrize(("status", "retryable"), [(499, False), (429, True), (599, True)])
def test_5_1_any_other_refusal_counts_by_its_class(body, status, retryable):
    problem = Problem.parse(status, body)
    assert (problem.kind, problem.status, problem.retryable) == (None, status, retryable)


@pytest.mark.parametrize("number", [-1, 2**64, True, 1.5, cbor2.CBORTag(4, [999_999_999, 1])])
def test_a_refusal_yields_only_numbers_that_our_messages_can_carry(number):
    body = cbor2.dumps({"session_state": STATE | {"round": number}, "x_m_cap": number})
    problem = Problem.parse(409, body)
    assert (problem.state, problem.m_cap) == (None, None)


def test_a_refusal_yields_only_text_that_our_messages_can_carry():
    assert Problem.parse(409, rb'{"detail": "a\ud800"}').detail == "a?"
    doubling = []
    for _ in range(60):
        doubling = [doubling, doubling]
    body = cbor2.dumps({"detail": doubling}, value_sharing=True)
    assert Problem.parse(409, body).detail == "status 409"


def test_5_1_a_session_identifier_has_one_spelling():
    session = bytes.fromhex("fbeffe" * 5 + "ff")
    segment = base64url(session)
    assert {"-", "_"} <= set(segment) and parse_session(segment) == session
    for other in (segment + "==", segment[:-1] + "x", segment[1:], segment.replace("-", "+")):
        assert parse_session(other) is None
