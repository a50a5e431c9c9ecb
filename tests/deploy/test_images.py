"""The closest to running the two images without a container engine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from sdcp.transport.tls.pki import init_ca, issue
from tests.deploy import containers
from tests.deploy.chart import ROOT, render, stages
from tests.frontend.chat.families import TOOLS, WEATHER, tiny_family_model
from tests.support.commands import Api, Shell, free_ports, until
from tests.support.namespaces import Network
from tests.support.tiny_models import EOS
from tests.test_install import built_wheel

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

SCHEMA = WEATHER["function"]["parameters"]
# What Triton does as an engine starts: it builds a module in C, and compiles a kernel.
COMPILE = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 32), 1.0)

compile_module_from_src('''
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
''', "launcher")
triton.compile(triton.compiler.ASTSource(fill, {"out": "*fp32"}), GPUTarget("cuda", 90, 32))
"""


@pytest.fixture
def light(tmp_path):
    """What the light image has at /opt/sdcp, made by the Dockerfile's own command."""
    source, prefix = tmp_path / "src", tmp_path / "opt"
    built_wheel(source / "dist")
    shutil.copy(ROOT / "constraints.txt", source)
    keyword, command = stages()["light-packages"][-1]
    assert keyword == "RUN"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environ = os.environ | {"PATH": path}
    command = command.replace("/opt/sdcp", str(prefix))
    subprocess.run(command, shell=True, cwd=source, env=environ, check=True)
    return prefix


def test_the_light_image_routes_and_caches_for_a_verifier_of_the_full_one(light, tmp_path):
    installed = {each.name.partition("-")[0] for each in light.glob("lib/*/*/*.dist-info")}
    assert {"sdcp", "redis", "obstore", "opentelemetry_sdk", "transformers"} <= installed
    heavy = ("torch", "triton", "nvidia", "cuda")
    assert not [name for name in installed if name.startswith(heavy)]

    target = tiny_family_model(tmp_path / "target", "smollm2")
    # With an empty cache, the light image's transformers has to load the tokenizer.
    program = "import sys, sdcp.models as m; print(m.Tokenizer.load(sys.argv[1]).encode('a'))"
    environ = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "empty")}
    command = [light / "bin/python", "-I", "-c", program, target]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[97]\n", "")
    init_ca(pki := tmp_path / "pki")
    api_port, *ports = free_ports(5)
    roles = ("cache", "router", "drafter", "verifier")
    uris = {role: f"https://127.0.0.1:{port}" for role, port in zip(roles, ports, strict=True)}
    config = tmp_path / "sdcp.toml"
    config.write_text(
        f'target = "{target}"\nserved_name = "tiny"\nstate_dir = "state"\n'
        f'[node]\nca = "pki/ca.crt"\nrouters = ["{uris["router"]}"]\n'
    )

    with Shell(tmp_path) as shell:

        def start(role, *flags):
            cert = issue(pki, role, uris[role], tmp_path / role).cert
            return shell.daemon(role, "--config", config, "--cert", cert, *flags)

        verifier = start("verifier")
        shell.program = [light / "bin/python", "-I"]  # which ignores the checkout in PYTHONPATH
        cache, router = start("cache"), start("router", "--port", api_port)
        drafter = start("drafter", "--draft", "suffix")
        api = Api(api_port, router).wait(2)

        def chat(**body):
            body |= {"model": "tiny", "messages": [{"role": "user", "content": "Rain?"}], "seed": 2}
            reply = api.http.post("/v1/chat/completions", json=body)
            assert reply.status_code == 200, reply.text
            return reply.json()["choices"][0]["message"]

        assert chat(max_tokens=8, ignore_eos=True)["content"]
        form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
        jsonschema.validate(json.loads(chat(response_format=form)["content"]), SCHEMA)
        named = {"type": "function", "function": {"name": "weather"}}
        [call] = chat(tools=TOOLS, tool_choice=named, logit_bias={EOS: 100})["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)

        for process in (router, drafter, verifier, cache):
            process.terminate()
            assert process.wait() == 0, process.log.read_text()


@pytest.mark.parametrize("name", ["sdcp-verifier-main", "sdcp-verifier-main--w1"])
def test_triton_compiles_as_a_pods_user_under_its_read_only_root(name, tmp_path):
    objects = render({"verifiers": {"main": {"engine": "vllm", "pods": 2}}})
    pod = objects["StatefulSet", name]["spec"]["template"] | {"metadata": {"name": name}}
    [container] = pod["spec"]["containers"]
    container |= {"command": ["python"], "args": ["/etc/sdcp/config/compile.py"], "env": []}
    volumes = {each["name"]: tmp_path / each["name"] for each in pod["spec"]["volumes"]}
    for folder in volumes.values():
        folder.mkdir()
        folder.chmod(0o777)
    (volumes["config"] / "compile.py").write_text(COMPILE)

    with Network("pod") as network:
        host = network["pod"]
        process = containers.process(tmp_path, host, pod, container, volumes, None, host.address)
        process.start()
        until(lambda: process.status is not None, "the compilers")
    assert process.status == 0, process.output()
    assert {".so", ".cubin"} <= {each.suffix for each in volumes["tmp"].rglob("*")}
