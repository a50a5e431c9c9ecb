"""Values that a reply gives a client, and that the client sends back in a later request."""

import base64

from pydantic_core import from_json

from sdcp.api.http.responses import to_json
from sdcp.frontend.chat.syntax import dumps
from sdcp.frontend.request import Json

_SIGNATURE = "sdcp1."  # with the version of what follows
_INVALID = "invalid_arguments"


def signature(omitted: str) -> str:
    """A thinking block's signature. It proves nothing, and holds any thinking that is not shown."""
    return _SIGNATURE + base64.b64encode(omitted.encode()).decode()


def omitted_thinking(text: str) -> str:
    """The thinking in a signature. Another server's has none. Raises ValueError."""
    if not text.startswith(_SIGNATURE):
        return ""
    return base64.b64decode(text.removeprefix(_SIGNATURE), validate=True).decode()


def tool_input(arguments: str) -> Json:
    """A call's arguments as an object, which holds their text if they are not a JSON object."""
    try:
        value = from_json(arguments.strip() or "{}")  # the parser of Anthropic's Python client
        to_json(value)  # refuses NaN, and numbers that are too large for a float
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {_INVALID: arguments}


def tool_arguments(given: Json) -> str:
    """The arguments behind a `tool_input`."""
    text = given.get(_INVALID)
    return text if len(given) == 1 and isinstance(text, str) else dumps(given)
