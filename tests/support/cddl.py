"""Checks bytes against proto/sdcp.cddl with a validator that shares no code with our decoder."""

import io
import re
from functools import cache
from pathlib import Path

import cbor2
import pycddl

SCHEMA = (Path(__file__).parents[2] / "proto" / "sdcp.cddl").read_text()


def validate(kind, data):
    """Raises pycddl.ValidationError unless `data` matches the rule `kind`, with no other key."""
    stream = io.BytesIO(data)
    try:
        value = cbor2.load(stream, allow_duplicate_keys=False)
    except cbor2.CBORDecodeError as error:
        raise pycddl.ValidationError(f"malformed CBOR: {error}") from error
    if stream.read(1):
        raise pycddl.ValidationError("trailing bytes")
    _check(kind, value)


def _check(kind, value):
    # pycddl both accepts and refuses wrongly on a choice between maps, and on arrays of them, so
    # those rules are taken apart here.
    if (array := re.search(rf"^{kind} = \[\* ([a-z-]+)\]$", SCHEMA, re.M)) and type(value) is list:
        for item in value:
            _check(array[1], item)
    elif choice := re.search(rf"^{kind} = ([a-z-]+) / ([a-z-]+)$", SCHEMA, re.M):
        try:
            _check(choice[1], value)
        except pycddl.ValidationError:
            _check(choice[2], value)
    else:
        _schema(kind).validate_cbor(cbor2.dumps(value))


@cache
def _schema(kind):
    # The validator starts from the first rule.
    return pycddl.Schema(f"root = {kind}\n{SCHEMA}")
