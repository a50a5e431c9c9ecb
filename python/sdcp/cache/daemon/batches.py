"""The format of batched requests between cache daemons, an extension. Bodies are CBOR arrays.

    POST x_appends   [[path, record, tag], ...]   gives   [new tag or [status, detail], ...]
    POST x_present   [path, ...]                  gives   [boolean, ...]

A daemon that has them sends `sdcp-cache-extensions: batch-1` in every response to another. Nobody
uses them before that, or after a 404. An array has at most 4,096 items.
"""

from typing import Any

import cbor2

from sdcp.cache.base import Malformed

HEADER = "sdcp-cache-extensions"
OFFER = "batch-1"
APPENDS = "x_appends"
PRESENT = "x_present"
MAX_ITEMS = 4096
MAX_BYTES = 8 << 20

encode = cbor2.dumps


def decode(body: bytes) -> list[Any]:
    try:
        items = cbor2.loads(body) if len(body) <= MAX_BYTES else None
    except (cbor2.CBORDecodeError, ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or len(items) > MAX_ITEMS:
        raise Malformed(f"a batch is a CBOR array of up to {MAX_ITEMS} items and {MAX_BYTES} bytes")
    return items


def has_types(item: object, *types: type) -> bool:
    return isinstance(item, list) and tuple(map(type, item)) == types
