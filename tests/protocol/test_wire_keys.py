"""proto/sdcp.cddl is the one list of wire keys. Every other place that has them must agree with it.

Types and ranges are compared with the decoder's in native/test_wire.py.
"""

import re
import typing
from collections import defaultdict
from pathlib import Path

import pytest

from sdcp.cache.daemon import batches
from sdcp.protocol import messages
from sdcp.protocol.codes import Action, StatusRole
from tests.support.cddl import SCHEMA
from tests.support.samples import MESSAGES

ROOT = Path(__file__).parents[2]
REQUIRED, OPTIONAL, TOGETHER = "required", "optional", "required only in a commit"
RULES = re.sub(r";.*", "", SCHEMA)
# Each map of the CDDL: for each key, its mark ("?" or "") and its type.
MAPS = {
    rule: {key: (mark, kind) for mark, key, kind in re.findall(r'(\??) "?(\w+)"?: (.+),', body)}
    for rule, body in re.findall(r"^([\w-]+) = \{(.*?)\}", RULES, re.M | re.S)
}


def in_cddl():
    """Each (message, key) with its presence. Elsewhere a commit and a fence are one `record`."""
    keys = {}
    for rule, members in MAPS.items():
        for key, (mark, _) in members.items():
            if rule == "commit" and not mark and key not in MAPS["fence"]:
                keys["record", key] = TOGETHER
            else:
                message = "record" if rule in ("commit", "fence") else rule
                keys[message, key] = OPTIONAL if mark else REQUIRED
    return keys


def in_rust():
    text = (ROOT / "rust/core/src/codec/schema.rs").read_text().partition("\nrules! {")[2]
    presence = {"": REQUIRED, "?": OPTIONAL, "&": TOGETHER}
    return {
        (rule.lower().replace("_", "-"), key): presence[mark]
        for rule, body in re.findall(r"([A-Z_]+) \{(.*?)\}", text, re.S)
        for mark, key in re.findall(r"(?:\[(.)\] )?(\w+): ", body)
    }


def in_python():
    """A typed dictionary cannot say that keys come together, so it has them as optional."""
    keys = {}
    for shape in filter(typing.is_typeddict, vars(messages).values()):
        rule = re.sub(r"\B([A-Z])", r"-\1", shape.__name__).lower()
        keys |= {(rule, key): REQUIRED for key in shape.__required_keys__}
        for key in shape.__optional_keys__:
            keys[rule, key] = TOGETHER if CDDL.get((rule, key)) == TOGETHER else OPTIONAL
    return keys


def in_samples():
    """A sample has every key, and so says nothing of which are optional."""

    def walk(rule, value):
        if isinstance(value, list):
            for item in value:
                yield from walk(rule, item)
        elif isinstance(value, dict):
            for key, item in value.items():
                yield rule, key
                _, kind = MAPS.get(rule, {}).get(key, ("", ""))
                yield from walk(kind.strip("[*+ ]"), item)

    samples = {kind: value for kind, value in MESSAGES.items() if isinstance(value, dict)}
    return {pair: CDDL.get(pair, "present") for each in samples.items() for pair in walk(*each)}


def in_docs():
    """The page lists only extensions, which are optional, and leaves the rest to the draft.

    A key in a table row that starts with a message's name belongs to that message. One that is
    described anywhere else on the page counts for every message that has it.
    """
    by_rule = defaultdict(set)
    for line in (ROOT / "docs/protocol.md").read_text().splitlines():
        row = re.match(r"\| (?:log )?([\w-]+) \|", line)
        rule = row[1] if row and row[1] in {rule for rule, _ in CDDL} else None
        by_rule[rule].update(re.findall(r"\bx_\w+", line))
    keys = {pair: presence for pair, presence in CDDL.items() if not pair[1].startswith("x_")}
    for key in by_rule.pop(None) - {batches.APPENDS, batches.PRESENT}:  # those two are paths
        rules = [rule for rule, known in CDDL if known == key] or ["any message"]
        keys |= {(rule, key): OPTIONAL for rule in rules}
    return keys | {(rule, key): OPTIONAL for rule, found in by_rule.items() for key in found}


CDDL = in_cddl()
PLACES = {
    "rust/core/src/codec/schema.rs": in_rust,
    "python/sdcp/protocol/messages.py": in_python,
    "tests/support/samples.py": in_samples,
    "docs/protocol.md": in_docs,
}


@pytest.mark.parametrize("place", PLACES)
def test_each_list_of_wire_keys_agrees_with_the_cddl(place):
    found = PLACES[place]()
    differences = [
        f"`{key}` of {rule} is {CDDL.get((rule, key), 'absent')} in proto/sdcp.cddl, "
        f"but {found.get((rule, key), 'absent')} in {place}"
        for rule, key in sorted({pair for pair, _ in CDDL.items() ^ found.items()})
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("numbers", [Action, StatusRole])
def test_registered_numbers_are_those_in_the_cddl(numbers):
    legend = ", ".join(f"{n.value} {n.name.lower().replace('_', '-')}" for n in numbers)
    assert f"; {legend}\n" in SCHEMA, f"protocol/codes.py has {legend}, unlike proto/sdcp.cddl"
