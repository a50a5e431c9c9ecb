"""How a check is registered, what it asserts with, and its result."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

Trial = TypeVar("Trial")
Body = TypeVar("Body", bound=Callable[..., Awaitable[None]])


class Failed(Exception):
    """The instance under test did something that the draft rules out."""


class Skipped(Exception):
    """Nothing can be concluded, or the instance under test declined something optional."""


class Result(NamedTuple):
    """The outcome of one check."""

    name: str
    outcome: Literal["pass", "fail", "skip"]
    reason: str  # empty for a pass
    seconds: float

    @property
    def section(self) -> str:
        return self.name.partition(" ")[0]


class Checks(Generic[Trial]):
    """A decorator that registers a module's checks. A name starts with its section of the draft."""

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[[Trial], Awaitable[None]]] = {}

    def __call__(self, name: str, **arguments: Any) -> Callable[[Body], Body]:
        """Registers a check. Stack it to run one function with several sets of arguments."""

        def register(body: Body) -> Body:
            self.by_name[name] = partial(body, **arguments)
            return body

        return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Failed(reason)


def same(what: str, found: object, expected: object) -> None:
    require(found == expected, f"{what} is {_show(found)}, not {_show(expected)}")


def _show(value: object) -> str:
    text = value.hex() if isinstance(value, bytes) else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
