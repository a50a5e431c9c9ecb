"""How many real JSON schemas are accepted, and whether their grammars let invalid values through.

python -m bench.schemas FOLDER [--count N] [--seed N]

FOLDER has JSON files at any depth. Each is a schema, or is like those in `maskbench/data` of
JSONSchemaBench: {"schema": ..., "tests": [{"valid": true, "data": ...}]}. The exit status is 1 if
under 98% are accepted without strict, or if anything invalid passes with it.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from bench.measure import print_table
from sdcp.grammar.relax import enforceable
from sdcp.grammar.schemas import BadGrammar
from tests.support.schema_grammar import SchemaGrammar, validator_of

_LEAST_ACCEPTED = 0.98
_SAMPLES = 3
_FIGURES = {
    "schemas accepted": ("accepted", "schemas"),
    "invalid instances that pass": ("invalid passed", "invalid"),
    "valid instances rejected": ("valid rejected", "valid"),
    "sampled outputs that jsonschema rejects": ("sample invalid", "sample"),
    "samples stopped by a limit of llguidance": ("sample failed", "sample begun"),
}


def check(path: Path, strict: bool) -> Counter[str]:
    """Counts one file's results, and prints each that is not as wanted."""
    content = json.loads(path.read_bytes())
    wrapped = isinstance(content, dict) and "schema" in content and "properties" not in content
    schema, tests = (content["schema"], content.get("tests", [])) if wrapped else (content, [])
    counts = Counter(["schemas"])

    def note(event: str, detail: Any) -> None:
        counts[event] += 1
        mode = "strict" if strict else "not strict"
        print(f"{path.name}, {mode}, {event}: {str(detail)[:300]!a}", file=sys.stderr)

    began = time.perf_counter()
    try:
        enforced = enforceable(schema, strict)
    except BadGrammar as error:
        note("refused", error)
        return counts
    finally:
        counts["microseconds"] = round((time.perf_counter() - began) * 1e6)
    counts["accepted"] += 1
    grammar = SchemaGrammar(enforced)
    for test in tests:
        counts["valid" if test["valid"] else "invalid"] += 1
        if grammar.allows(test["data"]) == test["valid"]:
            continue
        if test["valid"]:
            note("valid rejected", json.dumps(test["data"]))
        elif strict:
            note("invalid passed", test.get("python_error") or test.get("rust_error"))
        else:
            counts["invalid passed"] += 1
    for seed in range(_SAMPLES):
        counts["sample begun"] += 1
        try:
            text = grammar.sample(seed)
        except RuntimeError as error:
            note("sample failed", error)
            continue
        try:
            errors = text and [*validator_of(schema).iter_errors(json.loads(text))]
        except Exception as error:  # a malformed schema can fail anywhere in jsonschema
            note("sample unchecked", repr(error))
            continue
        counts["sample"] += bool(text)
        if errors and strict:
            note("sample invalid", f"{errors[0].validator}: {errors[0].message}")
        elif errors:
            counts["sample invalid"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    if not (paths := sorted(options.folder.rglob("*.json"))):
        parser.error(f"{options.folder} has no .json files")
    totals: list[Counter[str]] = [Counter(), Counter()]
    times: list[list[int]] = [[], []]
    for path in random.Random(options.seed).sample(paths, min(options.count, len(paths))):
        for strict in (False, True):
            try:
                counts = check(path, strict)
            except (json.JSONDecodeError, UnicodeDecodeError) as error:
                parser.error(f"{path} is not JSON: {error}")
            totals[strict] += counts
            times[strict].append(counts["microseconds"])
    rows = [
        [label, *(f"{total[part]} of {total[whole]}" for total in totals)]
        for label, (part, whole) in _FIGURES.items()
    ]
    spans = (f"{sorted(us)[len(us) // 2] / 1e3:.0f}, {max(us) / 1e3:.0f}" for us in times)
    rows.append(["ms to prepare one: median, most", *spans])
    print_table(["", "without strict", "with strict"], rows)
    loose, tight = totals
    too_few = loose["accepted"] < _LEAST_ACCEPTED * loose["schemas"]
    return int(too_few or tight["invalid passed"] + tight["sample invalid"] > 0)


if __name__ == "__main__":
    sys.exit(main())
