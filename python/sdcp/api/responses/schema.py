"""The body of a request for a response, and its translation into the front end's `Request`."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.openai.schema import Control
from sdcp.api.responses.items import Input, Item, messages_of
from sdcp.api.responses.tools import Choice, Tools, of_types
from sdcp.frontend.params import BadParameter, FallbackFloat, Params
from sdcp.frontend.request import Conversation, Json, Request, ToolChoice


class CreateBody(Body):
    """The body of `/v1/responses`."""

    input: Input = []
