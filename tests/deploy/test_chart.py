"""What the chart renders, and which values it refuses."""

import base64
import json
import re
import tomllib

import pytest
import yaml

from sdcp import SdcpError, process
from sdcp.config.load import load
from sdcp.transport.patterns import UriSet
from sdcp.transport.tls.credentials import identify
from tests.deploy.chart import CHART, ROOT, Refused, helm, render

pytestmark = pytest.mark.full

DISK = "ephemeral-storage"
MANY = {
    "certificates": {"issuer": {"name": "company", "kind": "ClusterIssuer"}},
    "api": {"tlsSecret": "public"},
    "defaults": {"autoscaling": {"enabled": True}, "config": {"cache": {"memory_bytes": 8 << 30}}},
    "routers": {"autoscaling": {"enabled": False}, "config": {"api": {"drain_s": 200.5}}},
    "verifiers": {
        "main": None,
        "big": {"model": "org/big", "tensorParallel": 4, "config": {"node": {"drain_s": 0}}},
        "small": {"model": "/models/small", "servedName": 'a "small" one'},
        "spot": {"model": "/models/small", "servedName": 'a "small" one'},
    },
    "drafters": {"guest": {"model": "suffix", "trusted": False}},
}


@pytest.fixture(scope="module")
def many():
    return render(MANY)


def pods(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind == "StatefulSet"
    }


def settings(objects, name, tmp_path):
    path = tmp_path / "sdcp.toml"
    path.write_text(objects["ConfigMap", name]["data"]["sdcp.toml"])
    return load(path)


def volume(pod, name):
    return next((each for each in pod["volumes"] if each["name"] == name), None)


def base_uri(name, pod, container):
    asked = volume(pod, f"{container}-tls")["csi"]["volumeAttributes"]
    uris = asked["csi.cert-manager.io/uri-sans"].replace("${POD_NAME}", f"{name}-7")
    identity = identify(uris.split(","))
    assert identity.role == container
    return identity.uri


@pytest.mark.parametrize("values", [{}, MANY])
def test_it_lints(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values)


def test_the_manuals_values_make_valid_configurations(tmp_path):
    manual = (ROOT / "docs/deployment.md").read_text().partition("## Kubernetes")[2]
    objects = render(yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]))
    loaded = {name: settings(objects, name, tmp_path) for name in pods(objects)}
    assert len(loaded) == 5 and len(loaded["sdcp-router"].each_target()) == 2


def test_it_names_this_release():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert {pod["containers"][0]["image"] for pod in pods(render()).values()} == {f"sdcp:{version}"}


def test_the_routers_serve_each_name_once(many, tmp_path):
    targets = settings(many, "sdcp-router", tmp_path).targets
    names = ['a "small" one', "org/big"]
    assert [(each.served_name, each.target) for each in targets] == [
        (names[0], "/models/small"),
        (names[1], "org/big"),
    ]
    big, spot = (settings(many, f"sdcp-verifier-{key}", tmp_path) for key in ("big", "spot"))
    assert (spot.target_name, big.target_name) == tuple(names)
    assert (spot.engine.tensor_parallel, big.engine.tensor_parallel) == (1, 4)


def test_only_trusted_pools_are_trusted(many, tmp_path):
    router, big = (settings(many, name, tmp_path) for name in ("sdcp-router", "sdcp-verifier-big"))
    drafting = UriSet(peer.uri for peer in router.router.peers if peer.trusted)
    for name, pod in pods(many).items():
        role = pod["containers"][0]["name"]
        own, cache = base_uri(name, pod, role), base_uri(name, pod, "cache")
        assert (own in drafting) == (name == "sdcp-drafter-main")
        assert (own in UriSet(big.verifier.trusted_drafters)) == (name == "sdcp-drafter-main")
        assert (own in UriSet(big.node.routers)) == (role == "router")
        assert cache in UriSet(big.cache.peers)
        for holder in (router, big):
            assert (cache in UriSet(holder.cache.trusted_caches)) == (role != "drafter")
        assert (cache in UriSet(big.cache.kv_peers)) == (name == "sdcp-verifier-big")
        assert (volume(pod, "etcd") is None) == (role == "drafter")


def test_grace_and_shared_memory_follow_the_configuration(many, tmp_path):
    for name, pod in pods(many).items():
        own = settings(many, name, tmp_path)
        role_s = 5 + own.api.drain_s if name == "sdcp-router" else own.node.drain_s
        needed_s = role_s + own.node.drain_s + 2 * process.STOP_S
        assert 0 <= pod["terminationGracePeriodSeconds"] - needed_s < 1
        limit = int(volume(pod, "shm")["emptyDir"]["sizeLimit"].removesuffix("Mi")) << 20
        assert own.cache.memory_bytes < limit <= 3 * own.cache.memory_bytes
    assert settings(many, "sdcp-verifier-big", tmp_path).node.drain_s == 0


def test_a_pool_has_replicas_or_an_autoscaler(many):
    for name in pods(many):
        fixed = "replicas" in many["StatefulSet", name]["spec"]
        assert fixed == (name == "sdcp-router") == (("HorizontalPodAutoscaler", name) not in many)


def test_a_pools_volume_and_resources_replace_the_defaults():
    own = {"model": "m", "models": {"emptyDir": {}}, "resources": {"limits": {"cpu": 1}}}
    shared = {"models": {"persistentVolumeClaim": {"claimName": "models"}}}
    made = pods(render({"defaults": shared, "verifiers": {"own": own}}))
    assert volume(made["sdcp-router"], "models") == {"name": "models", **shared["models"]}
    assert volume(made["sdcp-verifier-own"], "models") == {"name": "models", **own["models"]}
    [container] = made["sdcp-verifier-own"]["containers"]
    assert container["resources"] == own["resources"] | {"requests": {DISK: "4Gi"}}
    assert [variable["name"] for variable in container["env"]] == ["SDCP_ENGINE_THREADS"]


def test_growth_restarts_no_other_pod():
    before = render()
    more = {"main": {"replicas": 50}, "new": {"model": "suffix"}}
    after = render({"routers": {"replicas": 9}, "drafters": more})
    for key in (("StatefulSet", name) for name in pods(before)):
        assert after[key]["spec"]["template"] == before[key]["spec"]["template"]


def test_certificates_come_from_the_given_issuer_or_the_charts_own(many):
    def issuer(objects):
        asked = volume(pods(objects)["sdcp-router"], "cache-tls")["csi"]["volumeAttributes"]
        return tuple(asked[f"csi.cert-manager.io/issuer-{part}"] for part in ("kind", "name"))

    assert issuer(many) == ("ClusterIssuer", "company")
    assert not {kind for kind, _ in many} & {"Issuer", "Certificate"}
    own = render()
    authority = own["Certificate", "sdcp-authority"]["spec"]
    assert own[issuer(own)]["spec"]["ca"]["secretName"] == authority["secretName"]
    assert (
        authority["isCA"] and "selfSigned" in own["Issuer", authority["issuerRef"]["name"]]["spec"]
    )


def test_an_empty_secret_does_not_open_the_api(many):
    variables = {v["name"]: v for v in pods(many)["sdcp-router"]["containers"][0]["env"]}
    text = variables["SDCP_API_KEYS"]["value"].replace("$(API_KEYS)", "")
    with pytest.raises(SdcpError, match=r"api\.keys needs"):
        load(environ={"SDCP_API_KEYS": text})


def test_a_models_keys_reach_every_pod_that_reads_it(tmp_path):
    template, commit = "\ufeff{{ messages }}\r\n  é\r\n", "a" * 40
    own = {"model": "org/m", "revision": commit, "maxModelLen": 1000000, "chatTemplate": template}
    own |= {"generationConfig": "none", "reasoning": "inline", "specialTokensInText": True}
    pools = {"own": own, "twin": own, "short": {"model": "org/s", "maxModelLen": "2K"}}
    values = {"verifiers": pools, "drafters": {"main": {"target": "own"}}}
    objects = render(values)
    main, served, short = settings(objects, "sdcp-router", tmp_path).each_target()
    for name in ("sdcp-verifier-twin", "sdcp-drafter-main"):
        pod = settings(objects, name, tmp_path)
        assert (pod.target, pod.revision, pod.max_model_len) == ("org/m", commit, 1000000)
    assert (served.revision, served.max_model_len, short.max_model_len) == (commit, 1000000, 2048)
    assert (served.reasoning, served.special_tokens_in_text) == ("inline", True)
    assert (main.revision, main.chat_template, main.reasoning) == (None, None, "separate")
    files = objects["ConfigMap", "sdcp-router"]["binaryData"]
    assert served.chat_template.parent == tmp_path
    assert base64.b64decode(files[served.chat_template.name]).decode() == template
    own["chatTemplate"] += "!"
    router = "StatefulSet", "sdcp-router"
    assert render(values)[router]["spec"]["template"] != objects[router]["spec"]["template"]


def test_sampling_defaults_are_on_in_a_way_that_the_released_image_starts_with(tmp_path):
    def modes(values):
        objects = render(values)
        text = objects["ConfigMap", "sdcp-router"]["data"]["sdcp.toml"]
        (path := tmp_path / "sdcp.toml").write_text(text)
        listed = pods(objects)["sdcp-router"]["containers"][0]["env"]
        environ = {each["name"]: each.get("value", "") for each in listed}
        return text, [each.generation_config for each in load(path, environ).each_target()]

    text, applied = modes({})
    assert applied == ["auto"] and "generation_config" not in text
    assert modes({"routers": {"config": {"generation_config": "none"}}})[1] == ["none"]
    other = {"model": "other", "generationConfig": "none"}
    assert modes({"verifiers": {"other": other}})[1] == ["auto", "none"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"verifiers": {"main": {"revision": "main"}}}, "revision"),
        ({"verifiers": {"main": {"config": {"revision": "v1"}}}}, "revision"),
        ({"verifiers": {"a": {"model": "m", "revision": "a" * 40}, "b": {"model": "m"}}}, "differ"),
        ({"drafters": {"main": {"target": "absent"}}}, "absent, which is no verifier pool"),
    ],
)
def test_pods_that_could_read_different_models_are_refused(values, cause):
    with pytest.raises(Refused, match=cause):
        render(values)


def test_the_dashboard_reaches_grafana_unchanged():
    objects = render({"monitoring": {"dashboard": {"enabled": True}}})
    text = objects["ConfigMap", "sdcp-dashboard"]["data"]["sdcp.json"]
    assert json.loads(text) == json.loads((CHART / "dashboards/sdcp.json").read_text())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"verifier": {}}, "'verifier'|verifier is not allowed"),
        ({"verifiers": {"main": {"replica": 3}}}, "replica"),
        ({"verifiers": {"main": {"trusted": True}}}, "trusted"),
        ({"verifiers": {"other": {"replicas": 1}}}, "model"),
        ({"verifiers": {"Big": {"model": "m"}}}, "Big"),
        ({"verifiers": {"main": None}}, "at least one pool"),
        ({"verifiers": {"a" * 40: {"model": "m"}}}, "over 52 characters"),
        ({"verifiers": {k: {"model": k, "servedName": "one"} for k in "ab"}}, "different models"),
        ({"routers": {"autoscaling": {"minReplicas": 9}}}, "minReplicas above maxReplicas"),
        ({"routers": {"config": {"api": {"keys": ["secret"]}}}}, "api.keys"),
        ({"etcd": {"endpoints": []}}, "endpoints"),
        ({"etcd": {"endpoints": ["http://etcd:2379"]}}, "https"),
        ({"defaults": {"userId": 0}}, "userId"),
        ({"defaults": {"modelStorage": "400m"}}, "modelStorage"),
    ],
)
def test_bad_values_are_refused(values, cause):
    with pytest.raises(Refused) as refusal:
        render(values)
    assert re.search(cause, str(refusal.value)), refusal.value


SPANNING = {"model": "org/big", "engine": "vllm", "imageTag": "with-vllm", "pods": 3, "replicas": 2}


def test_each_pool_has_its_engine_head_and_adapters(tmp_path):
    own = {"engineArgs": ["--max-num-seqs=9"], "head": "mtp", "adapters": {"sql": "org/sql"}}
    drafter = {"engine": "llama.cpp", "engineArgs": ["-ngl 9"], "imageTag": "with-llama"}
    objects = render({"verifiers": {"main": SPANNING | own}, "drafters": {"main": drafter}})
    names = ("sdcp-verifier-main", "sdcp-drafter-main", "sdcp-router")
    verifier, drafter, router = (settings(objects, name, tmp_path) for name in names)
    assert (verifier.engine.factory, verifier.head) == ("vllm", "mtp")
    assert verifier.adapter_sources == {"sql": "org/sql"}
    assert (drafter.draft_engine.factory, drafter.draft_engine.args) == ("llama.cpp", ("-ngl 9",))
    assert router.each_target()[0].adapters == ("sql",)
    assert pods(objects)[names[1]]["containers"][0]["image"] == "sdcp:with-llama"

    first = "sdcp-verifier-main-$(POD_INDEX).sdcp-verifier.llm.svc.cluster.local"
    for rank, suffix in enumerate(["", "--w1", "--w2"]):
        assert objects["StatefulSet", names[0] + suffix]["spec"]["replicas"] == 2
        (container,) = pods(objects)[names[0] + suffix]["containers"]
        environ = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        assert container["image"] == "sdcp:with-vllm"
        assert load(environ=environ).engine.args == (
            *("--nnodes=3", "--pipeline-parallel-size=3", f"--node-rank={rank}"),
            *(f"--master-addr={first}", "--max-num-seqs=9"),
        )
    policy = objects["NetworkPolicy", names[0]]["spec"]
    assert policy["podSelector"] == objects["PodDisruptionBudget", names[0]]["spec"]["selector"]
    assert policy["ingress"][1]["from"] == [{"podSelector": policy["podSelector"]}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"engine": ""}, "needs the engine vllm"), ({"autoscaling": {"enabled": True}}, "autoscaled")],
)
def test_what_a_verifier_that_spans_pods_cannot_be(change, cause):
    with pytest.raises(Refused, match=cause):
        render({"verifiers": {"main": SPANNING | change}})


def containers(objects):
    """By the names of the StatefulSet, without the release's, and of the container."""
    return {
        (name.removeprefix("sdcp-"), container["name"]): container
        for name, pod in pods(objects).items()
        for container in (*pod.get("initContainers", ()), *pod["containers"])
    }


@pytest.mark.parametrize(
    ("resources", "asked", "device"),
    [
        ({"limits": {"nvidia.com/gpu": 1}}, None, "cuda"),
        ({"requests": {"nvidia.com/gpu": "2"}, "limits": {"nvidia.com/gpu": "2"}}, None, "cuda"),
        ({"limits": {"nvidia.com/mig-3g.40gb": 1}}, None, "cuda"),
        ({"limits": {"nvidia.com/gpu.shared": 1}}, None, "cuda"),
        ({"limits": {"nvidia.com/gpu": 2}}, "cuda:1", "cuda:1"),
        ({"limits": {"nvidia.com/gpu": 1}}, "auto", "auto"),
        ({"limits": {"nvidia.com/gpu": "0"}}, None, "auto"),
        ({"limits": {"amd.com/gpu": 1, "nvidia.com/hostdev": 1}}, None, "auto"),
        ({"claims": [{"name": "gpu"}]}, None, "auto"),
    ],
)
def test_a_pool_with_a_gpu_does_not_fall_back_to_the_cpu(resources, asked, device, tmp_path):
    config = {key: {"device": asked} for key in ("engine", "draft_engine") if asked}
    defaults = {"resources": resources, "config": config}
    objects = render({"defaults": defaults, "verifiers": {"gpu": {"model": "m"}}})
    assert settings(objects, "sdcp-verifier-gpu", tmp_path).engine.device == device
    assert settings(objects, "sdcp-drafter-main", tmp_path).draft_engine.device == device
    assert settings(objects, "sdcp-verifier-main", tmp_path).engine.device == (asked or "auto")


@pytest.mark.parametrize(
    ("own", "requested"),
    [
        ({}, "4Gi"),
        ({"modelStorage": "150Gi", "resources": {}}, "150Gi"),
        ({"models": {"emptyDir": {"sizeLimit": "9Gi"}}}, "4Gi"),
        ({"resources": {"requests": {DISK: "1Gi"}}}, "1Gi"),
        ({"resources": {"limits": {DISK: "1Gi"}}}, None),  # a request above it would be invalid
        ({"modelStorage": ""}, None),
        ({"models": {"emptyDir": {"medium": "Memory"}}}, None),
        ({"models": {"persistentVolumeClaim": {"claimName": "models"}}}, None),
    ],
)
def test_models_on_the_nodes_disk_are_requested(own, requested):
    made = containers(render({"verifiers": {"big": SPANNING | own}}))
    for key in (("verifier-big", "verifier"), ("verifier-big--w1", "worker")):
        assert made[key]["resources"].get("requests", {}).get(DISK) == requested
    assert made["router", "router"]["resources"]["requests"][DISK] == "256Mi"


@pytest.mark.parametrize(
    ("cache", "mount", "requested"),
    [
        ({}, "/other", None),
        ({"disk_bytes": 50 << 30}, "/other", str(50 << 30)),
        ({"disk_bytes": 50 << 30}, "/var/lib/sdcp/cache", None),
        ({"disk_bytes": 50 << 30, "disk_dir": "/other"}, "/other", None),
    ],
)
def test_a_cache_tier_on_the_nodes_disk_is_requested(cache, mount, requested):
    mounts = {"volumeMounts": [{"name": "own", "mountPath": mount}]}
    made = containers(render({"defaults": {"config": {"cache": cache}, "cache": mounts}}))
    assert made["verifier-main", "cache"]["resources"]["requests"].get(DISK) == requested


def test_routers_and_cache_daemons_take_the_light_image():
    def tags(values):
        made = containers(render({"verifiers": {"main": SPANNING}} | values))
        return {(role, each["image"].removeprefix("sdcp:")) for (_, role), each in made.items()}

    engines = {("verifier", "with-vllm"), ("worker", "with-vllm"), ("drafter", "all")}
    plain = {("router", "all"), ("cache", "all"), ("cache", "with-vllm")}
    assert tags({"image": {"tag": "all"}}) == engines | plain
    light = {"image": {"lightTag": "light"}, "defaults": {"imageTag": "all"}}
    engines.add(("cache", "light"))
    assert tags(light) == engines | {("router", "light")}
    assert tags(light | {"routers": {"imageTag": "own"}}) == engines | {("router", "own")}


def test_the_notes_name_the_pools_that_the_csi_driver_may_not_reach():
    def notes(values):
        return helm("install", "sdcp", "--dry-run=client", values=values).partition("NOTES:")[2]

    assert "OpenAI" in notes({}) and "tainted" not in notes({})
    gpu = {"main": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}
    spot = {"main": {"tolerations": [{"key": "spot", "operator": "Exists"}]}}
    text = notes({"verifiers": gpu, "drafters": spot})
    assert "tainted nodes: sdcp-drafter-main, sdcp-verifier-main." in text
    values = yaml.safe_load((CHART.parent / "csi-driver-values.yaml").read_text())
    assert yaml.safe_load(text.strip().splitlines()[-1]) == values
