"""LLM serving with draft and target models as separate services. See docs/getting-started.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.client import AsyncClient, Client
    from sdcp.config.settings import Settings
    from sdcp.drafter.options import Source
    from sdcp.frontend.completion import Delta
    from sdcp.frontend.params import Params
    from sdcp.llm import LLM, AsyncLLM, Result
    from sdcp.router.request import Speculation

    __version__: str

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "Client",
    "Delta",
    "Params",
    "Result",
    "SdcpError",
    "Settings",
    "Source",
    "Speculation",
]

# Imported on first use: every command and every role passes through this file.
_HOMES = {
    "LLM": "sdcp.llm",
    "AsyncClient": "sdcp.client",
    "AsyncLLM": "sdcp.llm",
    "Client": "sdcp.client",
    "Delta": "sdcp.frontend.completion",
    "Params": "sdcp.frontend.params",
    "Result": "sdcp.llm",
    "Settings": "sdcp.config.settings",
    "Source": "sdcp.drafter.options",
    "Speculation": "sdcp.router.request",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("sdcp._native").__version__
        if name not in _HOMES:
            raise AttributeError(f"module 'sdcp' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
