from sdcp.runner.admission import admit
from sdcp.runner.sequence import Sequence


def sequence(number, scope, length=3, priority=0, prefilled=False):
    made = Sequence(number, [0] * length, None, scope)
    made.priority, made.cached = priority, (length - 1) * prefilled
    return made


def numbers(waiting, held=(), most=8, step_tokens=100):
    return [each.number for each in admit(waiting, held, most, step_tokens)]


def test_a_quiet_scope_passes_anothers_burst_and_priority_holds_only_within_one():
    burst = [sequence(n, b"busy", priority=-(n == 5)) for n in range(2, 6)]
    held = [sequence(1, b"busy", prefilled=True)]
    assert numbers([*burst, sequence(6, b"quiet", priority=9)], held, most=4) == [6, 5, 2]


def test_a_salt_for_each_request_gains_no_places():
    burst = [sequence(n, b"busy key" + bytes([n]) * 8) for n in range(1, 6)]
    assert numbers([*burst, sequence(6, b"quietkey" * 2)], most=2) == [1, 6]


def test_only_a_steps_worth_of_prefill_is_handed_over():
    waiting = [sequence(n, b"a", length=61) for n in range(2, 6)]
    assert numbers(waiting) == [2, 3]
    assert numbers(waiting, [sequence(1, b"a", length=101)]) == []
