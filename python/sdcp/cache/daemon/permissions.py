"""The one permission table, applied on the sockets and over HTTP. Each check raises Denied.

Peers choose their own object names, so a name matters only where it is reserved; otherwise an
object's writer decides who may touch it: its role, and among drafters which one. The role `cache`
stands for a forwarding cache that does not say for whom it acts, and is trusted to have made these
checks itself.
"""

from typing import Literal, NamedTuple

from sdcp.cache.base import Denied
from sdcp.cache.refs import Ref
from sdcp.transport.base import Role


class Caller(NamedTuple):
    """Who calls, or who wrote an object."""

    role: Role
    instance: str = ""  # tells drafters apart; empty where that is not known
    stranger: bool = False  # it is on a host that this daemon does not trust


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


def check_read(caller: Caller, ref: Ref, writer: Caller | None) -> None:
    if caller.role == "drafter" and "verifier" in _owners(ref.name, writer):
        raise Denied(f"a drafter may not read {ref.name}, which is a verifier's")
    # Drafters share KV through scopes, where only one who has the tokens knows a page's name.
    if caller.stranger or not ref.shared:
        _check_instance(caller, ref.name, writer, "read")


def check_delete(caller: Caller, ref: Ref, writer: Caller | None) -> None:
    if caller.role != "router":
        check_role(caller.role, ref.name, writer, "delete")
        _check_instance(caller, ref.name, writer, "delete")


def check_write(caller: Caller, ref: Ref, writer: Caller | None) -> None:
    check_role(caller.role, ref.name, writer)
    if caller.stranger or not ref.shared:  # in a scope, a second write changes nothing
        _check_instance(caller, ref.name, writer, "write")


def check_role(role: Role, name: str, writer: Caller | None, verb: str = "write") -> None:
    for owner in _owners(name, writer):
        if role not in (owner, "cache"):
            raise Denied(f"a {role} may not {verb} {name}, which is a {owner}'s")


def _check_instance(caller: Caller, name: str, writer: Caller | None, verb: str) -> None:
    if writer and caller.role == writer.role == "drafter" and caller.instance != writer.instance:
        raise Denied(f"a drafter may not {verb} {name}, which is another drafter's")


def _owners(name: str, writer: Caller | None) -> list[Role]:
    reserved = [role for prefix, role in _RESERVED if name.startswith(prefix)][:1]
    return reserved if writer is None else [*reserved, writer.role]
