"""The edits that the benchmark of predictions makes."""

import difflib

from bench.prediction import before_edits

LINES = [f"    value_{number} = {number}\n" for number in range(60)]


def test_the_stated_share_of_lines_is_edited_in_three_ways_and_by_the_seed_alone():
    def edit(seed):
        return before_edits("".join(LINES), 0.1, seed, ["other words", ""])

    matcher = difflib.SequenceMatcher(None, edit(0).splitlines(keepends=True), LINES)
    kinds = sorted(kind for kind, *_ in matcher.get_opcodes() if kind != "equal")
    assert kinds == ["delete", "delete", "insert", "insert", "replace", "replace"]
    assert edit(0) == edit(0) != edit(1)
