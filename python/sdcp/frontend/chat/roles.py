"""Joins the messages whose order of roles a chat template would refuse, or not show."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from sdcp.errors import SdcpError
from sdcp.frontend.request import Message
from sdcp.models import Tokenizer

_LATE_SYSTEM = ("system", "user", "assistant", "user", "system")
_TWO_USERS = ("user", "user")


def fit_roles(messages: Sequence[Message], tokenizer: Tokenizer) -> list[Message]:
    """Puts a later system message, or a user's second in a row, into the turn beside it if need be.

    Moving a system message to the top would change the start of the prompt, whose KV is cached.
    """
    joins_system, joins_user = (not _shows(tokenizer, each) for each in (_LATE_SYSTEM, _TWO_USERS))
    runs = [(first, [first.content]) for first in messages[:1]]
    for before, message in pairwise(messages):
        head, texts = runs[-1]
        late = joins_system and message.role == "system"
        after_late = joins_system and before.role == "system"
        if late and head.role == "assistant":
            runs.append((message._replace(role="user"), [message.content]))
        elif late or ((joins_user or after_late) and head.role == message.role == "user"):
            texts.append(message.content)
        else:
            runs.append((message, [message.content]))
    return [head._replace(content="\n".join(filter(None, texts))) for head, texts in runs]


@lru_cache(maxsize=128)
def _shows(tokenizer: Tokenizer, roles: tuple[str, ...]) -> bool:
    """Whether a template shows turns with these roles, each in its place."""
    marks = [f"turn-{at}" for at in range(len(roles))]
    turns = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        return re.findall(r"turn-\d", tokenizer.render_chat(turns)) == marks
    except SdcpError:
        return False
