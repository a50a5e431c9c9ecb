"""A schema's grammar over single bytes, to try values against and to sample from."""

import json

import jsonschema
import numpy as np
import referencing
from llguidance import LLMatcher, LLTokenizer

from sdcp.grammar.precheck_child import LIMITS
from sdcp.grammar.schemas import json_part

_BYTES = LLTokenizer("byte")
_LONGEST_SAMPLE = 3000
_WEIGHTS = np.full(256, 0.02)
_WEIGHTS[0x20:0x7F] = 1
_WEIGHTS[[*b'"]},']] = 25, 15, 4, 6  # so that strings, arrays and objects end


def validator_of(schema):
    """jsonschema's validator for the schema's draft. With an empty registry it fetches nothing."""
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


class SchemaGrammar:
    def __init__(self, schema):
        self._schema = schema
        grammar = f"start: {json_part(schema)}"
        self._matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LIMITS)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def allows(self, value):
        """Whether a model could write this value, with its keys as they are or as listed."""
        return self._spells(value) or self._spells(self._ordered(value, [self._schema]))

    def _ordered(self, value, schemas):
        parts = {}
        for schema in schemas:
            self._gather(schema, parts)
        parts = [*parts.values()]
        if isinstance(value, list):
            items = [s for part in parts for s in (*part.get("prefixItems", ()), part.get("items"))]
            return [self._ordered(item, items) for item in value]
        if not isinstance(value, dict):
            return value

        def schemas_of(key):
            for part in parts:
                yield part.get("properties", {}).get(key, part.get("additionalProperties"))
                yield from part.get("patternProperties", {}).values()

        names = [n for key in ("properties", "required") for p in parts for n in p.get(key, ())]
        keys = dict.fromkeys(name for name in (*names, *value) if name in value)
        return {key: self._ordered(value[key], schemas_of(key)) for key in keys}

    def _gather(self, schema, parts):
        """Adds a schema, and those that apply in its place, in the order of their properties."""
        if not isinstance(schema, dict) or id(schema) in parts:
            return
        parts[id(schema)] = schema
        for key, value in schema.items():
            if key == "properties":
                parts[id(schema)] = parts.pop(id(schema))
            elif key == "$ref":
                self._gather(self._schema["$defs"][value.rpartition("/")[2]], parts)
            elif key in ("allOf", "anyOf", "oneOf"):
                for branch in value:
                    self._gather(branch, parts)

    def _spells(self, value):
        text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
        matcher = self._matcher.deep_copy()
        for byte in text:
            matcher.compute_bitmask()  # as in generation, since this renews the lexer's fuel
            if not matcher.try_consume_tokens([byte]):
                return False
        return matcher.is_accepting()

    def sample(self, seed):
        """A random output, or "" if it grows too long. Raises RuntimeError if llguidance fails."""
        matcher, random, text = self._matcher.deep_copy(), np.random.default_rng(seed), bytearray()
        while len(text) < _LONGEST_SAMPLE:
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                raise RuntimeError(matcher.get_error())
            sums = np.cumsum(_WEIGHTS * np.unpackbits(mask, count=256, bitorder="little"))
            if matcher.is_accepting() and (not sums[-1] or random.random() < 0.3):
                return text.decode()
            text.append(int(np.searchsorted(sums, random.random() * sums[-1], side="right")))
            matcher.consume_token(text[-1])
        return ""
