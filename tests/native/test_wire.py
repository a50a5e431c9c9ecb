import cbor2
import pycddl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp._native import wire
from sdcp._native.wire import ContractError, DecodeError
from tests.support import cddl
from tests.support.samples import ABSENT, CONTRACT, MESSAGES, changed, paths

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
leaves = st.integers(-(2**64), 2**64 - 1) | st.booleans() | st.text() | st.binary()
encodable = st.recursive(
    leaves, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=12
)
anything = st.recursive(
    leaves | st.none() | st.floats() | st.just(cbor2.undefined),
    lambda x: st.lists(x) | st.dictionaries(leaves, x) | st.builds(cbor2.CBORTag, st.just(999), x),
    max_leaves=8,
)
kinds = st.sampled_from(sorted(MESSAGES))
STATE = MESSAGES["session-state"]
OPEN = MESSAGES["session-open"]


def with_entry(message, key, value):
    """The encoded map with one more entry, given as raw CBOR."""
    data = wire.encode(message)
    return bytes([data[0] + 1]) + key + value + data[1:]


def respelled(value, random):
    """The same value in shuffled order, with wide integers and indefinite lengths."""
    if isinstance(value, bool):
        return cbor2.dumps(value)
    if isinstance(value, int):
        return b"\x1b" + value.to_bytes(8) if value >= 0 else b"\x3b" + (~value).to_bytes(8)
    if isinstance(value, dict):
        entries = random.sample(sorted(value.items()), len(value))
        start, parts = b"\xbf", [respelled(x, random) for entry in entries for x in entry]
    elif isinstance(value, list):
        start, parts = b"\x9f", [respelled(x, random) for x in value]
    else:
        cut = random.randint(0, len(value))
        start = b"\x7f" if isinstance(value, str) else b"\x5f"
        parts = [cbor2.dumps(value[:cut]), cbor2.dumps(value[cut:])]
    return start + b"".join(parts) + b"\xff"


def accepts(check, refusal, kind, data):
    try:
        check(kind, data)
    except refusal:
        return False
    return True


@seeded
@given(encodable)
def test_encoding_agrees_with_cbor2(value):
    assert wire.encode(value) == cbor2.dumps(value, canonical=True)


@pytest.mark.parametrize("bits", [0, 8, 16, 32, 63, 64])
def test_integers_at_each_change_of_width(bits):
    numbers = (23, 24, 2**bits - 1, 2**bits % 2**64, -(2**bits), -24, -25)
    assert wire.encode(numbers) == cbor2.dumps(numbers)


@pytest.mark.parametrize("value", [None, 1.0, {1: 2}, {1}, 2**64, -(2**64) - 1, 2**200, "\ud800"])
def test_encoding_refuses_what_no_message_holds(value):
    with pytest.raises((TypeError, ValueError), match="encode"):
        wire.encode([value])


def test_encoding_refuses_a_cycle():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="deeper"):
        wire.encode(cycle)


@seeded
@given(kinds, st.randoms(use_true_random=True))
def test_any_spelling_decodes_alike(kind, random):
    data = respelled(MESSAGES[kind], random)
    assert wire.decode(kind, data) == cbor2.loads(data) == MESSAGES[kind]


@seeded
@given(st.integers(0, 2**64 - 1), st.lists(st.integers(0, 2**64 - 1)), st.text(), st.binary())
def test_decoding_agrees_with_cbor2(number, tokens, text, blob):
    output = MESSAGES["output"] | {"finish": number, "tokens": tokens}
    output |= {"x_reason": text, "x_origins": blob}
    assert wire.decode("output", cbor2.dumps(output)) == output


@pytest.mark.parametrize("kind", MESSAGES)
def test_the_decoder_and_the_cddl_draw_the_same_line(kind):
    message = MESSAGES[kind]
    cddl.validate(kind, wire.encode(message))
    for path in list(paths(message))[1:]:
        for new in (ABSENT, None, True, 1.0, -1, 0, 4, 65, 101, 1001, "x", b"x", [], {}):
            data = cbor2.dumps(changed(message, path, new))
            ours = accepts(wire.decode, DecodeError, kind, data)
            theirs = accepts(cddl.validate, pycddl.ValidationError, kind, data)
            # Section 5.2: an unknown action is never sent, but it is read.
            if path[-1] in ("action", "x_action", "finish", "kind") and new in (65, 101, 1001):
                assert (ours, theirs) == (True, False)
            elif path[-2:] == ("bad_words", 0) and type(new) is int:
                # pycddl takes a number for an inner array.
                assert not ours, new
            else:
                assert ours == theirs, (path, new)


@pytest.mark.parametrize("kind", MESSAGES)
def test_the_cddl_check_refuses_stray_members_and_bytes(kind):
    message = MESSAGES[kind]
    stray = changed(message, (0,) if isinstance(message, list) else ("x_new",), {"x_new": 1})
    data = wire.encode(message)
    for bad in (wire.encode(stray), data + b"\0", data[:-1]):
        with pytest.raises(pycddl.ValidationError):
            cddl.validate(kind, bad)


@seeded
@given(anything.filter(lambda key: key not in list(STATE)), anything)
def test_unknown_keys_are_skipped_outside_the_contract(key, value):
    data = with_entry(STATE, cbor2.dumps(key), cbor2.dumps(value))
    assert wire.decode("session-state", data) == STATE


@pytest.mark.parametrize(
    ("path", "new", "cause"),
    [
        (("x_new",), 1, 'contract: unknown key "x_new"'),
        ((7,), 1, "contract: unknown key"),
        (("sampling", "min_p"), 1, 'contract.sampling: unknown key "min_p"'),
        (("m_max",), 65, "m_max: 65 is above 64"),
        (("m_max",), 0, "m_max: 0 is below 1"),
        (("rule",), True, "rule: expected an unsigned integer, found bool"),
        (("rule",), cbor2.CBORTag(2, b"\1"), "found tag"),
        (("fallback", 1), 4, r"fallback\[1\]: 4 is none of"),
        (("fallback",), [], "fallback: must not be empty"),
        (("target",), b"short", "expected 32 bytes, found 5"),
        (("stop",), ABSENT, 'missing "stop"'),
        ((), [], "expected a map"),
    ],
)
def test_a_fault_in_the_contract_is_a_contract_error(path, new, cause):
    contract = changed(CONTRACT, path, new)
    for kind in ("contract", "session-open", "assignment"):
        message = contract if kind == "contract" else MESSAGES[kind] | {"contract": contract}
        with pytest.raises(ContractError, match=cause):
            wire.decode(kind, cbor2.dumps(message))


def test_only_the_contract_is_closed():
    opening = changed(OPEN, ("x_policies", 0, "sampling", "min_p"), 1)
    assert wire.decode("session-open", wire.encode(opening)) == OPEN


BAD_MESSAGES = {
    "1 trailing bytes": ("tokens", b"\x80\0"),
    'duplicate key "epoch"': ("session-open", with_entry(OPEN, b"\x78\5epoch", b"\1")),
    'duplicate key "x"': ("record", b"\xa3\x61x\0\x65epoch\1\x61x\0"),
    'missing "contract"': ("session-open", wire.encode(changed(OPEN, ("contract",), ABSENT))),
    'missing "emitted"': ("record", wire.encode({"epoch": 1, "round": 1})),
    "neither a verdict": ("replies", wire.encode([{"status": 409}])),
    "out of place": ("session-state", with_entry(STATE, b"\x61x", b"\x81\xff")),
    "deeper": ("session-state", with_entry(STATE, b"\x61x", b"\x81" * 100_000 + b"\0")),
    "utf-8": ("event", with_entry(STATE, b"\x61\xff", b"\0")),
    "end of input": ("tokens", b"\x9b" + b"\xff" * 8),
    "items": ("tokens", b"\x9f" + bytes(2**21 + 1) + b"\xff"),
    "longer than": ("tokens", bytes(2**24 + 1)),
}


@pytest.mark.parametrize("cause", BAD_MESSAGES)
def test_a_bad_message_is_refused_with_its_cause(cause):
    with pytest.raises(DecodeError, match=cause) as raised:
        wire.decode(*BAD_MESSAGES[cause])
    assert raised.type is DecodeError


def test_an_unknown_kind_is_the_callers_mistake():
    with pytest.raises(ValueError, match="no kind") as raised:
        wire.decode("greeting", b"\0")
    assert raised.type is ValueError


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_cut_message_is_malformed(kind):
    data = wire.encode(MESSAGES[kind])
    for length in range(len(data)):
        with pytest.raises(DecodeError, match="malformed") as raised:
            wire.decode(kind, data[:length])
        assert raised.type is DecodeError


def test_a_log_is_a_sequence_of_fences_and_commits():
    records = [MESSAGES["record"], {"epoch": 2}, MESSAGES["record"]]
    data = b"".join(map(wire.encode, records))
    assert wire.decode_sequence("record", data) == records
    assert wire.decode_sequence("record", b"") == []
    with pytest.raises(DecodeError, match=r"record\[2\]"):
        wire.decode_sequence("record", data[:-1])


@seeded
@given(kinds, st.randoms(use_true_random=True))
def test_random_and_mutated_bytes_are_refused_or_understood(kind, random):
    spellings = (wire.encode(MESSAGES[kind]), respelled(MESSAGES[kind], random))
    for _ in range(300):
        data = bytearray(random.choice([*spellings, random.randbytes(30)]))
        for _ in range(random.randint(1, 3)):
            start = random.randint(0, len(data))
            data[start : start + random.randint(0, 2)] = random.randbytes(random.randint(0, 2))
        try:
            decoded = wire.decode(kind, bytes(data))
        except DecodeError:
            continue
        assert wire.decode(kind, wire.encode(decoded)) == decoded
