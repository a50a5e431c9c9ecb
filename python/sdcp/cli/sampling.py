"""Checks the sampling flags, before a model loads."""

from collections.abc import Mapping
from typing import Any

from sdcp.cli.flags import SAMPLING
from sdcp.errors import SdcpError
from sdcp.frontend.params import BadParameter, Params


def sampling_from(flags: Mapping[str, Any], max_tokens: int | None) -> dict[str, Any]:
    """The flags that were given, by the names that `Params` and the API share."""
    fields = {"max_tokens": max_tokens} | {name: flags[name] for name in SAMPLING}
    given: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    try:
        Params(**given)
    except BadParameter as error:
        raise SdcpError(f"--{error.param.replace('_', '-')} {error.complaint}") from None
    return given
