"""A cluster that serves only the command that runs it."""

import secrets
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from sdcp.cluster.catalog import Progress, with_adapters
from sdcp.cluster.layout import LOOPBACK
from sdcp.cluster.local import LocalCluster
from sdcp.config.settings import MetricsSettings, Settings
from sdcp.transport.h2.server import listen


def apart(settings: Settings) -> Settings:
    """The settings without folders and ports, since the same file may configure a live server."""
    node = replace(settings.node, socket_dir=None)
    return replace(settings, state_dir=None, verifiers=1, node=node, metrics=MetricsSettings())


async def with_own_api(
    settings: Settings, progress: Progress, work: Callable[[str, str], Coroutine[Any, Any, None]]
) -> None:
    """Runs every role and the API, until `work` ends. That gets the API's URL and key.

    The port is on loopback, and its only key never leaves this process.
    """
    from sdcp.api.server import ApiServer  # slow to import, and `apart` does not need it

    key = secrets.token_urlsafe()
    options = replace(
        settings.api, api_keys=(key,), keys_file=None, tls_cert=None, tls_key=None, drain_s=0
    )
    async with LocalCluster(apart(settings), progress=progress) as cluster:
        cluster.router.registry.sole_target = not settings.adapters
        with listen(LOOPBACK, 0) as listener:
            models = with_adapters(settings, cluster.model)
            api = ApiServer(cluster.router, models, options, listener)
            await api.start()
            try:
                await cluster.unless_lost(work(api.url, key))
            finally:
                await api.close()
