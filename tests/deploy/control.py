"""A real control plane on one namespace host: etcd, the API server, controllers and CoreDNS."""

import json
import secrets
import ssl
from contextlib import ExitStack

import httpx

from tests.deploy.chart import CHART, helm
from tests.support.servers import Etcd, Process

NAMESPACE = "llm"
_API = "https://127.0.0.1:6443"
_GROUPS = {
    "statefulsets": "apis/apps/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "podmonitors": "apis/monitoring.coreos.com/v1",
}
_CONTROLLERS = "statefulset,endpointslice,serviceaccount,disruption"
_COREFILE = """.:53 {{
    bind {address}
    ready 127.0.0.1:8181
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} tests
    }}
}}
"""
# The real definitions are not at hand. These let Helm install such objects, and check nothing.
_CUSTOM = [
    ("cert-manager.io", "Issuer"),
    ("cert-manager.io", "Certificate"),
    ("monitoring.coreos.com", "PodMonitor"),
]


class ControlPlane:
    """A context manager, for a thread that has entered `host`."""

    def __init__(self, folder, host):
        self.host, self.folder = host, folder
        self.etcd = Etcd(folder / "etcd", hosts=[host] * 3)
        self.kubeconfig = folder / "kubeconfig"

    def __enter__(self):
        with ExitStack() as self._stack:
            self._stack.enter_context(self.etcd)
            self._start_api()
            self.start(
                *("kube-controller-manager", f"--kubeconfig={self.kubeconfig}"),
                *(f"--controllers={_CONTROLLERS}", "--leader-elect=false", "--secure-port=0"),
            )
            corefile = _COREFILE.format(address=self.host.address, kubeconfig=self.kubeconfig)
            (self.folder / "Corefile").write_text(corefile)
            dns = self.start("coredns", "-conf", self.folder / "Corefile")
            dns.wait_until(lambda: self.http.get("http://127.0.0.1:8181/ready").is_success)
            self._furnish()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, program, *arguments):
        process = Process(self.folder / program, program, *arguments, host=self.host)
        self._stack.callback(process.kill)
        process.start()
        return process

    def call(self, method, path, body=None):
        """A path without a leading slash is a kind of object in the namespace, and what follows."""
        if not path.startswith("/"):
            group = _GROUPS.get(path.partition("/")[0], "api/v1")
            path = f"/{group}/namespaces/{NAMESPACE}/{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"content-type": kind, "authorization": f"Bearer {self._token}"}
        reply = self.http.request(method, _API + path, json=body, headers=headers)
        assert reply.is_success, f"{method} {path}: {reply.text}"
        return reply.json()

    def install(self, values, *flags, chart=CHART):
        flags = ("--install", "--namespace", NAMESPACE, *flags, "sdcp")
        return helm("upgrade", *flags, values=values, kubeconfig=self.kubeconfig, chart=chart)

    def _start_api(self):
        own, etcd = self.etcd.authority.credentials("cache", _API), self.etcd.options
        self._token = secrets.token_hex(16)
        (self.folder / "tokens").write_text(f"{self._token},tests,1,system:masters\n")
        cluster = {"server": _API, "certificate-authority": str(own.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "tests",
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": self._token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        server = self.start(
            *("kube-apiserver", "--bind-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(
                f"--advertise-address={self.host.address}",
                "--service-cluster-ip-range=10.96.0.0/24",
            ),
            *(f"--etcd-servers={','.join(etcd['etcd_endpoints'])}", f"--etcd-cafile={own.ca}"),
            *(f"--etcd-certfile={etcd['etcd_cert']}", f"--etcd-keyfile={etcd['etcd_key']}"),
            *(f"--tls-cert-file={own.cert}", f"--tls-private-key-file={own.key}"),
            *(f"--token-auth-file={self.folder}/tokens", f"--service-account-issuer={_API}"),
            f"--service-account-key-file={own.cert}",
            f"--service-account-signing-key-file={own.key}",
        )
        tls = ssl.create_default_context(cafile=own.ca)
        self.http = self._stack.enter_context(httpx.Client(verify=tls, trust_env=False, timeout=60))
        server.wait_until(lambda: self.call("GET", "/api/v1/namespaces/default"))

    def _furnish(self):
        for group, kind in _CUSTOM:
            plural = f"{kind.lower()}s"
            anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version = {"name": "v1", "served": True, "storage": True}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
            }
            definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
            self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        strict = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": strict}})
