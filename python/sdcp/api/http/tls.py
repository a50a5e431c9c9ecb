"""TLS on the public port."""

import ssl

import uvicorn

from sdcp.api.options import ApiOptions
from sdcp.transport.tls.credentials import public_context


def context_for(options: ApiOptions) -> ssl.SSLContext | None:
    return public_context(options.tls_cert, options.tls_key) if options.tls_cert else None


def secure(config: uvicorn.Config, context: ssl.SSLContext | None) -> None:
    """uvicorn's own context would read the files only once."""
    config.load()
    config.ssl = context
