"""How the router speaks to a peer: in the draft's messages alone, or with our extensions.

A session builds each message in full, and the peer's dialect leaves out what it would not know.
"""

from sdcp.protocol.messages import Message, without_extensions
from sdcp.protocol.refs import base64url, session_url
from sdcp.router.effects import Call

ROUND_S = 600.0  # a verifier answers some calls only once the round in progress is over


class Dialect:
    """One peer's dialect. A call that the draft lacks is None unless the peer is `extended`."""

    def __init__(self, uri: str, extended: bool) -> None:
        self._uri = uri
        self._extended = extended  # it lists the feature `control`
        self.decodes_on_request = extended  # as a verifier, it can be told to self-decode
        self.watches_drafter = extended  # it tells a silent drafter from a long queue, and says so
        self.carries_policies = extended  # its openings and verdicts hold the sampling profile
        self.reads_log = extended  # it takes a resumed session's tokens from the commit log

    def message(self, message: Message) -> Message:
        return message if self._extended else without_extensions(message)

    def policy_url(self, session: bytes, seq: int) -> str:
        url = f"{session_url(self._uri, session)}/policy"
        return f"{url}?seq={seq}" if self._extended else url

    def release(self, session: bytes, epoch: int, suspend: bool) -> Call | None:
        """Stops a session at a verifier: for good, or with `suspend` for this epoch."""
        if not self._extended:
            return None
        url = session_url(self._uri, session)
        if suspend:
            return Call("verifier", "POST", f"{url}/x-suspend?epoch={epoch}", None, "output", 5.0)
        return Call("verifier", "DELETE", f"{url}?epoch={epoch}", timeout_s=5.0)

    def unassign(self, session: bytes, epoch: int, seq: int) -> Call | None:
        """Has a verifier take a session from its drafter and self-decode it."""
        url = f"{session_url(self._uri, session)}/drafter?epoch={epoch}&seq={seq}"
        return Call("verifier", "DELETE", url, timeout_s=ROUND_S) if self._extended else None

    def withdraw(self, session: bytes, epoch: int, seq: int) -> Call | None:
        """Has a drafter free a session. Untold, it learns that from its next proposal."""
        url = f"{self._uri}/assignments/{base64url(session)}?epoch={epoch}&seq={seq}"
        return Call("drafter", "DELETE", url, timeout_s=2.0) if self._extended else None
