"""The document behind the dashboard and `sdcp status`."""

import time
from collections.abc import Mapping, Sequence

from sdcp.api.openai.replies import Json
from sdcp.frontend.completion import ServedModel
from sdcp.router.registry import Instance
from sdcp.router.service import Router

VERSION = 1


def describe(
    router: Router, models: Sequence[ServedModel], totals: Mapping[str, int], uptime_s: float
) -> Json:
    instances = sorted(
        router.registry.instances.values(), key=lambda i: (i.identity.role != "verifier", i.uri)
    )
    targets, serves = [model.target for model in models], router.registry.serves
    failovers = router.metrics.get_sample_value("sdcp_failovers_total") or 0
    return {
        "version": VERSION,
        "router": router.host.uri,
        "unix_s": time.time(),
        "uptime_s": round(uptime_s, 3),
        "sessions": len(router.generations),
        "models": [
            {
                "name": model.target.name,
                "ready": router.ready(model.target),
                "chat": model.tokenizer.has_chat_template,
            }
            for model in models
        ],
        "instances": [
            _instance(instance, [target.name for target in targets if serves(instance, target)])
            for instance in instances
        ],
        "counters": {**totals, "failovers": int(failovers)},
        "incidents": [incident._asdict() for incident in router.incidents.recent],
    }


def _instance(instance: Instance, targets: list[str]) -> Json:
    accept_milli = instance.status.get("accept_milli")
    return {
        "role": instance.identity.role,
        "uri": instance.uri,
        "name": instance.name,
        "model": None if instance.model is None else instance.model.hex(),
        "targets": targets,
        "alive": not instance.lost,
        "trusted": instance.peer.trusted,
        "load": instance.status["load"],
        "queue": instance.status["queue"],
        "sessions": instance.sessions,
        "acceptance": None if accept_milli is None else accept_milli / 1000,
    }
