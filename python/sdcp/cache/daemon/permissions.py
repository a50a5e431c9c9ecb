"""The one permission table, applied on the sockets and over HTTP. Each check raises Denied.

Peers choose their own object names, so a name matters only where it is reserved; otherwise the
role that wrote an object decides who may touch it. The role `cache` stands for a forwarding cache
that does not say for whom it acts, and is trusted to have made these checks itself.
"""

from typing import Literal

from sdcp.cache.base import Denied
from sdcp.transport.base import Role

Action = Literal[
    "create a log", "read a log", "fence a log", "commit to a log", "delete a log", "delete a space"
]

_ALLOWED: dict[Action, tuple[Role, ...]] = {
    "create a log": ("router", "cache"),
    "read a log": ("router", "verifier", "cache"),
    "fence a log": ("router", "cache"),
    "commit to a log": ("verifier", "cache"),
    "delete a log": ("router", "cache"),
    "delete a space": ("router", "cache"),
}

# The first prefix that matches names the only role that may write.
_RESERVED: tuple[tuple[str, Role], ...] = (
    ("target_kv", "verifier"),
    ("prompt_kv", "verifier"),
    ("prompt", "router"),
    ("tokens", "router"),
)


def check(role: Role, action: Action) -> None:
    if role not in _ALLOWED[action]:
        raise Denied(f"a {role} may not {action}")


# Below, `writer` is None while the object is absent or in another cache.


def check_read(role: Role, name: str, writer: Role | None) -> None:
    if role == "drafter" and "verifier" in _owners(name, writer):
        raise Denied(f"a drafter may not read {name}, which is a verifier's")


def check_delete(role: Role, name: str, writer: Role | None) -> None:
    if role != "router":
        check_write(role, name, writer, "delete")


def check_write(role: Role, name: str, writer: Role | None, verb: str = "write") -> None:
    for owner in _owners(name, writer):
        if role not in (owner, "cache"):
            raise Denied(f"a {role} may not {verb} {name}, which is a {owner}'s")


def _owners(name: str, writer: Role | None) -> list[Role]:
    reserved = [role for prefix, role in _RESERVED if name.startswith(prefix)][:1]
    return reserved if writer is None else [*reserved, writer]
