import cbor2
import pytest

from sdcp._native import wire
from sdcp.protocol.log import BrokenLog, replay

START = bytes(32)


def commit(epoch, number, before, emitted, **changes):
    record = {"epoch": epoch, "round": number, "emitted": emitted}
    record["committed"] = len(before) + len(emitted)
    record["digest"] = wire.chain_extend(START, before + emitted)
    return cbor2.dumps(record | changes)


def test_6_8_a_fenced_writers_record_behind_a_fence_is_ignored():
    records = [
        commit(1, 1, [], [5]),
        cbor2.dumps({"epoch": 2}),
        commit(2, 2, [5], [6, 7]),
        commit(1, 2, [5], [9]),
    ]
    history = replay(b"".join(records), START)
    assert (history.epoch, history.round, history.tokens) == (2, 2, [5, 6, 7])


@pytest.mark.parametrize(
    "second",
    [
        commit(1, 3, [5], [6]),
        commit(1, 2, [4], [6]),
        commit(1, 2, [5], [6], committed=3),
        commit(1, 2, [5], [6])[:-1],
    ],
    ids=["gap", "fork", "length", "torn"],
)
def test_6_8_a_log_that_does_not_follow_on_is_refused(second):
    with pytest.raises(BrokenLog):
        replay(commit(1, 1, [], [5]) + second, START)
