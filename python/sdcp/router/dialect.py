"""How the router speaks to a peer: in the draft's messages alone, or with our extensions.

A session builds each message in full, and the peer's dialect leaves out what it would not know.
"""

from dataclasses import dataclass

from sdcp.protocol.messages import Message, without_extensions
from sdcp.protocol.refs import base64url, session_url
from sdcp.router.effects import Call

ROUND_S = 600.0  # a verifier answers some calls only once the round in progress is over


@dataclass
class Plain:
    """The dialect of a peer that knows only the draft. A call that the draft lacks is None."""

    uri: str
    decodes_on_request = False  # as a verifier, it can be told to self-decode
    watches_drafter = False  # it tells a silent drafter from a long queue, and sends an event
    carries_policies = False  # its openings and verdicts hold the sampling profile
    reads_log = False  # it takes a resumed session's tokens from the commit log

    def message(self, message: Message) -> Message:
        return without_extensions(message)

    def policy_url(self, session: bytes, seq: int) -> str:
        return f"{session_url(self.uri, session)}/policy"

    def release(self, session: bytes, epoch: int, suspend: bool) -> Call | None:
        """Stops a session at a verifier: for good, or with `suspend` for this epoch."""
        return None

    def unassign(self, session: bytes, epoch: int, seq: int) -> Call | None:
        """Has a verifier take a session from its drafter and self-decode it."""
        return None

    def withdraw(self, session: bytes, epoch: int, seq: int) -> Call | None:
        """Has a drafter free a session. Untold, it learns that from its next proposal."""
        return None


class Extended(Plain):
    """The dialect of a peer that lists the feature `control`."""

    decodes_on_request = watches_drafter = carries_policies = reads_log = True

    def message(self, message: Message) -> Message:
        return message

    def policy_url(self, session: bytes, seq: int) -> str:
        return f"{super().policy_url(session, seq)}?seq={seq}"

    def release(self, session: bytes, epoch: int, suspend: bool) -> Call:
        url = session_url(self.uri, session)
        if suspend:
            return Call("verifier", "POST", f"{url}/x-suspend?epoch={epoch}", None, "output", 5.0)
        return Call("verifier", "DELETE", f"{url}?epoch={epoch}", timeout_s=5.0)

    def unassign(self, session: bytes, epoch: int, seq: int) -> Call:
        url = f"{session_url(self.uri, session)}/drafter?epoch={epoch}&seq={seq}"
        return Call("verifier", "DELETE", url, timeout_s=ROUND_S)

    def withdraw(self, session: bytes, epoch: int, seq: int) -> Call:
        url = f"{self.uri}/assignments/{base64url(session)}?epoch={epoch}&seq={seq}"
        return Call("drafter", "DELETE", url, timeout_s=2.0)
