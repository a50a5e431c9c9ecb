import json

import pytest

from sdcp.api.http import body
from sdcp.api.http.responses import ApiError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(7))
def test_only_what_is_outside_strings_counts(monkeypatch, shift, encoding):
    """The shifts put each character of each escape at the end of a slice."""
    monkeypatch.setattr(body, "_SLICE_CHARS", 7)
    monkeypatch.setattr(body, "MAX_STRUCTURES", 6)
    texts = [" " * shift + '{[,\\"\\\\"{\\', '"[[\n\\', "é{,"]
    assert body.parse_json(json.dumps([*texts, {}, []]).encode(encoding)) == [*texts, {}, []]
    with pytest.raises(ApiError, match="6 may be objects"):
        body.parse_json(json.dumps([*texts, {}, [[]]]).encode(encoding))
