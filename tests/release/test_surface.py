"""The public surface against surface.txt, the list of all that has been released.

Lines are only added to that list. A signature that grows gets a second line beside the old one.
"""

import asyncio
from pathlib import Path

import pytest

from tests.release.surface import collect

LIST = Path(__file__).with_name("surface.txt")
LISTED = {line for line in LIST.read_text().splitlines() if line and not line.startswith("#")}


@pytest.fixture(scope="module")
def offered():
    return asyncio.run(collect())


def parameters(text):
    """For each name, whether it is optional and its position, which is None if it has none."""
    found, positional = {}, True
    for place, each in enumerate(filter(None, text.removesuffix(")").split(", "))):
        positional &= not each.startswith("*")
        if each not in ("*", "/"):
            optional = each.endswith("=...") or each.startswith("*")
            found[each.removesuffix("=...")] = optional, place if positional else None
    return found


def serves(new, old):
    """Whether whatever was written for the line `old` still works with `new`."""
    if old in (new, f"{new} required"):
        return True
    (name, _, now), (old_name, called, then) = new.partition("("), old.partition("(")
    if name != old_name or not called or not now or ("/" in now and "/" not in then):
        return False
    now, then = parameters(now), parameters(then)
    kept = all(
        each in now and now[each][0] >= optional and place in (None, now[each][1])
        for each, (optional, place) in then.items()
    )
    return kept and all(now[each][0] for each in now.keys() - then.keys())


def test_nothing_released_is_gone_or_incompatible(offered):
    lost = [old for old in sorted(LISTED - offered) if not any(serves(n, old) for n in offered)]
    assert not lost, "users rely on these, so restore them:\n" + "\n".join(lost)


def test_all_that_is_offered_is_listed(offered):
    new = sorted(offered - LISTED)
    assert not new, f"if these are meant to be public, add the lines to {LIST}:\n" + "\n".join(new)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, b=..., d=..., *, c=...)", True),
        ("f(a=..., b=..., c=...)", True),
        ("f(a, b=..., *, c=..., **more)", True),
        ("f(a, b=...)", False),
        ("f(x, b=..., *, c=...)", False),
        ("f(a, d=..., b=..., *, c=...)", False),
        ("f(a, b, *, c=...)", False),
        ("f(a, *, b=..., c=...)", False),
        ("f(a, /, b=..., *, c=...)", False),
        ("f(a, b=..., *, c=..., d)", False),
        ("async f(a, b=..., *, c=...)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, compatible):
    assert serves(new, "f(a, b=..., *, c=...)") == compatible
