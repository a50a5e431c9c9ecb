"""Varies a sound JSON body: each pair of bytes puts one of some values at one of its places."""

import contextlib
import copy
import json

ODD_VALUES = [None, True, -1, 0, 2**64, 10**400, 0.5, float("nan"), "", "é\0", "\ud800", "<|end|>"]
ODD_VALUES += [[], {}, [[]], [{}], {"type": []}, {"role": {"a": 1}}]


class Variations:
    def __init__(self, body, keys, values):
        self._text, self._values = json.dumps(body), [*ODD_VALUES, *values]
        self.places = [*_places(body), *((key,) for key in keys if key not in body)]

    def of(self, pairs):
        body = json.loads(self._text)
        for place, value in zip(pairs[::2], pairs[1::2], strict=False):
            *path, last = self.places[place % len(self.places)]
            with contextlib.suppress(LookupError, TypeError):  # an earlier pair replaced that part
                holder = body
                for key in path:
                    holder = holder[key]
                holder[last] = copy.deepcopy(self._values[value % len(self._values)])
        return json.dumps(body).encode()


def _places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in inner:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from _places(item, (*path, key))
