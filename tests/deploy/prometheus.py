"""A real Prometheus that scrapes as a PodMonitor asks, translated here in the Operator's place."""

import json
import re

_META = "__meta_kubernetes_"
_LISTEN = "127.0.0.1:9090"


class Prometheus:
    def __init__(self, control, monitor):
        self._http = control.http
        jobs = [
            {
                "job_name": endpoint["port"],
                "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": "kubeconfig"}],
                "scrape_interval": endpoint["interval"],
                "relabel_configs": _rules(monitor["spec"]["selector"]["matchLabels"], endpoint),
            }
            for endpoint in monitor["spec"]["podMetricsEndpoints"]
        ]
        config = control.folder / "prometheus.yml"
        config.write_text(json.dumps({"scrape_configs": jobs}))
        flags = (f"--config.file={config}", f"--web.listen-address={_LISTEN}")
        server = control.start("prometheus", *flags)
        server.wait_until(lambda: self._http.get(f"http://{_LISTEN}/-/ready").is_success)

    def query(self, expression):
        reply = self._http.get(f"http://{_LISTEN}/api/v1/query", params={"query": expression})
        assert reply.is_success, reply.text
        return reply.json()["data"]["result"]


def _rules(labels, endpoint):
    wanted = {f"pod_label_{re.sub(r'[./]', '_', key)}": value for key, value in labels.items()}
    wanted["pod_container_port_name"] = endpoint["port"]
    added = {"namespace": f"{_META}namespace", "pod": f"{_META}pod_name"}
    return [
        *({"action": "keep", "source_labels": [_META + k], "regex": v} for k, v in wanted.items()),
        *({"source_labels": [source], "target_label": label} for label, source in added.items()),
        *(
            {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
            for rule in endpoint["relabelings"]
        ),
    ]
