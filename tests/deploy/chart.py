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


def helm(*arguments, values=None, kubeconfig=os.devnull, chart=CHART):
    """It reads none of the user's settings, so it knows no cluster but the one given."""
    program = shutil.which("helm", path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")
    if program is None:
        raise FileNotFoundError("helm is not installed: run .ci/kubernetes")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "values.json").write_text(json.dumps(values or {}))
        of_chart = (chart, "--values", f"{home}/values.json") if chart else ()
        done = subprocess.run(
            [program, *arguments, *of_chart],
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
    """The Dockerfile's stages by name, each as its instructions: (keyword, the rest).

    A stage that starts from another begins with that one's instructions.
    """
    found, current = {}, []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = rest.split()
            current = found[name] = [*found.get(parent, ())]
        elif keyword.isupper():
            current.append((keyword, " ".join(rest.split())))
    return found


def variables(stage):
    """What a stage sets in the environment. Variables in the values are not expanded."""
    lines = (rest for keyword, rest in stages()[stage] if keyword == "ENV")
    return dict(pair.split("=") for line in lines for pair in line.split())
