import pytest

from sdcp.cache.base import Malformed
from sdcp.cache.refs import Resolver
from sdcp.protocol.refs import base64url, belongs_to

BASE = "https://cache.test"
MINE = bytes(16)


@pytest.mark.parametrize("start", ["sessions/other/sessions", "scopes/a/scopes", "sessions/scopes"])
def test_9_an_object_of_another_space_cannot_pass_for_a_sessions_own(start):
    ref = f"{BASE}/{start}/{base64url(MINE)}/q"
    assert belongs_to(ref, MINE, MINE)
    with pytest.raises(Malformed):
        Resolver(BASE, []).resolve(ref)
