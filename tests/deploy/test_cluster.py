"""The chart, installed on a real control plane, with its pods as hosts in network namespaces."""

import base64
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sdcp.cache.folders import default_shm_dir
from tests.deploy.control import NAMESPACE, ControlPlane
from tests.deploy.node import Node
from tests.deploy.prometheus import Prometheus
from tests.deploy.volumes import Volumes
from tests.engines import checkpoints
from tests.engines.serving import VLLM_ARGS, VLLM_ON_CPU, engine_flags
from tests.support.namespaces import Network
from tests.support.pki import Authority
from tests.support.slow_engine import BRAKES, SLOW
from tests.support.tiny_models import assert_greedy, tiny_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

KEY = {"authorization": "Bearer second"}
VALUES = {
    "dnsCacheSeconds": 1,
    "defaults": {
        "replicas": 1,
        "models": {"persistentVolumeClaim": {"claimName": "models"}},
        "config": {
            "always_speculate": True,
            "node": {"ttl_ms": 15_000},  # for a busy machine
            "drafter": {"sparse_top": 0},  # so that rows go from one daemon to another
        },
    },
    "routers": {"replicas": 1},
    "verifiers": {
        "main": {
            "model": "/models/tiny",
            "servedName": "tiny",
            "replicas": 1,
            "resources": {"requests": {"cpu": "500m"}},
            "config": {"engine": {"factory": SLOW}},
            "env": [{"name": BRAKES, "value": "/models/brakes"}],
        },
    },
    "drafters": {
        "main": {
            "model": "/models/tiny",
            "resources": {"requests": {"cpu": 1}},
            "autoscaling": {"enabled": True, "minReplicas": 1},
        },
    },
    "monitoring": {
        "podMonitor": {"enabled": True, "interval": "2s"},
        "dashboard": {"enabled": True},
    },
}
FIRST = {"sdcp-router-0", "sdcp-verifier-main-0", "sdcp-drafter-main-0"}


@pytest.fixture
def cluster(tmp_path):
    models = tmp_path / "models"
    (models / "brakes").mkdir(parents=True)
    tiny_model(models / "tiny")
    for path in (models, *models.rglob("*")):
        path.chmod(0o777)
    pods = [f"pod{number}" for number in range(10)]
    with ExitStack() as stack:
        memory = stack.enter_context(tempfile.TemporaryDirectory(dir=default_shm_dir()))
        network = stack.enter_context(Network("control", *pods))
        host = stack.enter_context(network["control"].entered())
        control = stack.enter_context(ControlPlane(tmp_path, host))
        etcd = control.etcd.options
        files = {"ca.crt": "etcd_ca", "tls.crt": "etcd_cert", "tls.key": "etcd_key"}
        add_secret(control, "sdcp-etcd", {k: etcd[v].read_bytes() for k, v in files.items()})
        add_secret(control, "sdcp-api-keys", {"keys": b"first,second\n"})
        volumes = Volumes(
            control, Authority(tmp_path / "pki"), tmp_path, memory, {"models": models}
        )
        node = stack.enter_context(Node(tmp_path, control, volumes, map(network.hosts.get, pods)))
        values = VALUES | {"etcd": {"endpoints": etcd["etcd_endpoints"]}}
        yield SimpleNamespace(
            control=control, node=node, values=values, models=models, slow=models / "brakes/slow"
        )


def add_secret(control, name, files):
    data = {key: base64.b64encode(content).decode() for key, content in files.items()}
    control.call("POST", "secrets", {"metadata": {"name": name}, "data": data})


class Api:
    def __init__(self, cluster, pod, scheme="http"):
        self._http, self._url = cluster.control.http, f"{scheme}://{cluster.node.ready[pod]}:8000"

    def _call(self, method, path, **options):
        named = {"sni_hostname": "sdcp"}
        return self._http.request(method, self._url + path, extensions=named, **options)

    def post(self, headers=KEY, **body):
        body = {"model": "tiny", "prompt": "hello", "max_tokens": 24, "ignore_eos": True} | body
        return self._call("POST", "/v1/completions", json=body, headers=headers)

    def stream(self, prompt, **body):
        """The text, and the last choice."""
        reply = self.post(prompt=prompt, stream=True, **{"temperature": 0} | body)
        *events, last = re.findall(r"^data: (.*)$", reply.text, re.MULTILINE) or [reply.text]
        assert last == "[DONE]" and len(events) > 1
        choices = [json.loads(event)["choices"][0] for event in events]
        return "".join(choice["text"] for choice in choices), choices[-1]

    def instances(self):
        """Those that are alive, by the name of their pod."""
        status = self._call("GET", "/sdcp/status", headers=KEY).json()
        return {
            each["uri"].removeprefix("https://").partition(".")[0]: each
            for each in status["instances"]
            if each["alive"] and each["role"] != "router"
        }


def test_the_chart_serves_grows_shrinks_and_is_watched(cluster):
    control, node = cluster.control, cluster.node
    assert "http://sdcp.llm.svc:8000/v1" in control.install(cluster.values)
    prometheus = Prometheus(control, control.call("GET", "podmonitors/sdcp"))
    node.wait(lambda: node.ready.keys() == FIRST)
    serves(Api(cluster, "sdcp-router-0"))
    grows(cluster)
    shrinks_while_streaming(cluster)
    is_watched(cluster, prometheus)
    adds_a_target_and_tls(cluster)


def serves(api):
    assert api.post(headers={}).status_code == 401
    assert api.post(model="absent").status_code == 404
    _, choice = api.stream("hello", temperature=1)
    assert choice["sdcp"]["rule"] == 2 and choice["sdcp"]["accepted"] > 0


def grows(cluster):
    """The first pods are not restarted, and no file of theirs names the new ones."""
    control, node = cluster.control, cluster.node
    untrusted = {"model": "suffix", "trusted": False}
    cluster.values["drafters"] = VALUES["drafters"] | {"guest": untrusted}
    control.install(cluster.values)
    for name in ("sdcp-router", "sdcp-verifier-main"):
        control.call("PATCH", f"statefulsets/{name}/scale", {"spec": {"replicas": 2}})
    everyone = FIRST | {"sdcp-router-1", "sdcp-verifier-main-1", "sdcp-untrusted-guest-0"}
    node.wait(lambda: node.ready.keys() == everyone)
    for router in ("sdcp-router-0", "sdcp-router-1"):
        api = Api(cluster, router)
        node.wait(lambda api=api: len(api.instances()) == len(everyone) - 2)
        trusted = {name for name, each in api.instances().items() if each["trusted"]}
        assert trusted == {"sdcp-drafter-main-0"}
    budget = "poddisruptionbudgets/sdcp-verifier-main"
    node.wait(lambda: control.call("GET", budget)["status"]["disruptionsAllowed"] == 1)
    assert not node.stopped


def shrinks_while_streaming(cluster):
    control, node = cluster.control, cluster.node
    staying, leaving = Api(cluster, "sdcp-router-0"), Api(cluster, "sdcp-router-1")
    asked = [
        (api, f"{n} is a prompt") for n, api in enumerate([staying, staying, leaving, leaving])
    ]
    expected = [staying.stream(prompt, max_tokens=200)[0] for _, prompt in asked]
    node.wait(lambda: not any(each["load"] for each in staying.instances().values()))

    def held():
        views = staying.instances(), leaving.instances()
        return [sum(view[f"sdcp-verifier-main-{n}"]["sessions"] for view in views) for n in (0, 1)]

    cluster.slow.touch()
    with ThreadPoolExecutor(len(asked)) as clients:
        streams = [clients.submit(api.stream, prompt, max_tokens=200) for api, prompt in asked]
        node.wait(lambda: sum(held()) == len(asked))
        assert held()[1]
        for name in ("sdcp-router", "sdcp-verifier-main"):
            control.call("PATCH", f"statefulsets/{name}/scale", {"spec": {"replicas": 1}})
        node.wait(lambda: "sdcp-verifier-main-1" in node.stopped)
        cluster.slow.unlink()
        assert [stream.result()[0] for stream in streams] == expected
    node.wait(lambda: "sdcp-router-1" in node.stopped)
    assert node.stopped == {
        "sdcp-verifier-main-1": {"verifier": 0, "cache": 0},
        "sdcp-router-1": {"router": 0, "cache": 0},
    }


def adds_a_target_and_tls(cluster):
    """That replaces the router, which the others then find at a new address."""
    control, node = cluster.control, cluster.node
    before = node.ready["sdcp-router-0"]
    expected, _ = Api(cluster, "sdcp-router-0").stream("hello")
    split = {"model": "/models/tiny", "servedName": "split", "tensorParallel": 2}
    public = control.etcd.authority.credentials("router", "https://sdcp")
    files = {"tls.crt": public.cert.read_bytes(), "tls.key": public.key.read_bytes()}
    add_secret(control, "public", files)
    cluster.values["verifiers"] = VALUES["verifiers"] | {"split": split}
    control.install(cluster.values | {"api": {"tlsSecret": "public"}})
    node.wait(lambda: node.ready.get("sdcp-router-0", before) != before)
    api = Api(cluster, "sdcp-router-0", "https")
    node.wait(lambda: {"sdcp-verifier-main-0", "sdcp-verifier-split-0"} <= api.instances().keys())
    assert api.stream("hello")[0] == api.stream("hello", model="split")[0] == expected
    assert node.stopped.keys() == {"sdcp-verifier-main-1", "sdcp-router-1", "sdcp-router-0"}


def is_watched(cluster, prometheus):
    control, node = cluster.control, cluster.node
    node.wait(lambda: prometheus.query("sdcp_failovers_total > 0"))
    other = 'sdcp_cache_tier_up{pod="sdcp-verifier-main-0", tier=~"https://sdcp-verifier-main-1.*"}'
    assert prometheus.query(f"max_over_time({other}[15m])")

    dashboard = json.loads(control.call("GET", "configmaps/sdcp-dashboard")["data"]["sdcp.json"])
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = target["expr"].replace("$namespace", NAMESPACE).replace("$__rate_interval", "15m")
        series = node.wait(lambda query=query: prometheus.query(query))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()

    [scaler] = control.call("GET", "horizontalpodautoscalers")["items"]
    metric = scaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
    pool = scaler["spec"]["scaleTargetRef"]["name"]
    assert len(prometheus.query(f'{metric}{{namespace="{NAMESPACE}", pod="{pool}-0"}}')) == 1


@pytest.mark.vllm
def test_a_verifier_on_vllm_spans_two_pods(cluster):
    dense = checkpoints.dense(cluster.models / "dense")
    _, merged = checkpoints.adapter(cluster.models / "lora", dense, 1)
    for path in cluster.models.rglob("*"):
        path.chmod(0o777)
    environ = VLLM_ON_CPU | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    pool = {
        "model": "/models/dense",
        "replicas": 1,
        "engine": "vllm",
        "imageTag": "vllm",
        "pods": 2,
        "adapters": {"tuned": "/models/lora"},
        "engineArgs": [flag.partition("=")[2] for flag in engine_flags(VLLM_ARGS)],
        "env": [{"name": name, "value": value} for name, value in environ.items()],
    }
    drafter = {"model": "/models/dense", "replicas": 1}
    pools = {"verifiers": {"main": pool}, "drafters": {"main": drafter}}
    cluster.control.install(cluster.values | pools)
    cluster.node.wait(lambda: cluster.node.ready.keys() == {*FIRST, "sdcp-verifier-main--w1-0"})
    reply = Api(cluster, "sdcp-router-0").post(model="tuned", temperature=0, sdcp={"tokens": True})
    report = reply.raise_for_status().json()["choices"][0]["sdcp"]
    assert_greedy(merged, list(b"hello"), [token["id"] for token in report["tokens"]])
    assert report["drafted"] > 0
