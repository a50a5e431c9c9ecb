"""Helm on the chart, and the instructions of the Dockerfile."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/sdcp"


class Refused(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """It reads none of the user's settings, so it knows no cluster but the one given."""
    program = shutil.which("helm", path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")
    if program is None:
        raise FileNotFoundError("helm is not installed: run .ci/kubernetes")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "values.json").write_text(json.dumps(values or {}))
        done = subprocess.run(
            [program, *arguments, CHART, "--values", f"{home}/values.json"],
            env={"HOME": home, "KUBECONFIG": str(kubeconfig)},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def render(values=None, release="sdcp"):
    """The objects by kind and name."""
    text = helm("template", release, "--namespace", "llm", "--kube-version", "1.30", values=values)
    objects = [each for each in yaml.safe_load_all(text) if each]
    named = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(named) == len(objects)
    return named


def stages():
    """For each stage of the Dockerfile, its instructions as (keyword, the rest)."""
    found = []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            found.append([])
        if found and keyword.isupper():
            found[-1].append((keyword, " ".join(rest.split())))
    return found
