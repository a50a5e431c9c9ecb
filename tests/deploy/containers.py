"""Runs a container's command with its mounts, its user and a read-only root.

This Python and this checkout stand in for the image's files. The rest of the image, its entry point
and its variables, is read from the Dockerfile.
"""

import json
import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from tests.deploy.chart import ROOT, stages, variables
from tests.engines.serving import VLLM_PYTHON
from tests.support.servers import Process

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/dev", "/proc", "/sys")
_PROGRAMS = Path(sys.prefix).resolve() / "bin"
_CODE = sorted({ROOT, _PROGRAMS.parent, Path(sys.base_prefix)})


def process(folder, host, pod, container, volumes, secret, name_server):
    """`volumes` are the pod's folders by name, and `secret` reads one."""
    (root := folder / "root").mkdir(parents=True)
    (etc := folder / "etc").mkdir()
    (etc / "resolv.conf").write_text(f"nameserver {name_server}\n")
    (etc / "hosts").write_text(f"127.0.0.1 localhost\n{host.address} {pod['metadata']['name']}\n")
    shutil.copy("/etc/ld.so.cache", etc)

    steps = [("mount", "-t", "tmpfs", "-o", "mode=755", "root", root)]

    def mount(source, path, options):
        steps.append(("mkdir", "-p", f"{root}{path}"))
        steps.append(("mount", "-o", options, source, f"{root}{path}"))

    for path in filter(os.path.exists, _SYSTEM):
        mount(path, path, "rbind")
    steps.append(("cp", "-r", etc, root))
    for each in container["volumeMounts"]:
        mount(
            volumes[each["name"]], each["mountPath"], "bind,ro" if each.get("readOnly") else "bind"
        )
    for path in _CODE:
        mount(path, path, "bind,ro")
    if container["securityContext"]["readOnlyRootFilesystem"]:
        steps.append(("mount", "-o", "remount,ro", root))

    user = "--userspec={runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])
    environ = [f"{name}={value}" for name, value in _environment(pod, container, secret).items()]
    entry = container.get("command") or json.loads(dict(stages()["full"])["ENTRYPOINT"])
    command = [*entry, *container["args"]]
    steps.append(("exec", "chroot", user, "--groups=", root, "env", "-i", *environ, *command))
    script = "\n".join(shlex.join(map(str, step)) for step in steps)
    return Process(folder, "unshare", "--mount", "sh", "-ec", script, host=host)


def _environment(pod, container, secret):
    programs = VLLM_PYTHON.parent if container["image"].endswith(":vllm") else _PROGRAMS
    found = {name: text for name, text in variables("full").items() if "$" not in text}
    found |= {"PATH": f"{programs}:/usr/bin", "PYTHONPATH": f"{ROOT}/python:{ROOT}"}
    for variable in container.get("env", ()):
        match variable:
            case {"value": text}:
                value = re.sub(r"\$\((\w+)\)", lambda match: found[match[1]], text)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = secret(name)[key].decode()
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1"}}}:
                cpu = container["resources"]["requests"]["cpu"]
                value = math.ceil(int(cpu[:-1]) / 1000) if cpu.endswith("m") else cpu
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                value = pod["metadata"]["labels"][re.fullmatch(r".*labels\['(.*)'\]", path)[1]]
            case {"name": _, **rest} if not rest:  # the API server drops an empty value
                value = ""
            case _:
                raise NotImplementedError(variable)
        found[variable["name"]] = value
    return found
