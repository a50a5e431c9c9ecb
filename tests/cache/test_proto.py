"""The committed code matches proto/*.proto. Run this file as a script to regenerate it."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NAMES = ("cache", "etcd")


def generated(name):
    return ROOT / f"python/sdcp/cache/{name}_pb2.py"


def protoc(name, *outputs):
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-Isdcp/cache={ROOT / 'proto'}"]
    subprocess.run([*command, *outputs, f"sdcp/cache/{name}.proto"], check=True)


def regenerate(name):
    protoc(name, f"--python_out={ROOT / 'python'}", f"--pyi_out={ROOT / 'python'}")
    # protoc pins its own release as the oldest runtime. What remains is a descriptor and the
    # builder calls, which are the same in every release that we support.
    pin = r"^_runtime_version\.Validate.*?^\)\n|^[^\n]*(runtime_version|Python Version)[^\n]*\n"
    generated(name).write_text(re.sub(pin, "", generated(name).read_text(), flags=re.M | re.S))
    stub = generated(name).with_suffix(".pyi")
    stub.write_text('# mypy: disable-error-code="type-arg"\n' + stub.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_generated_code_is_current(tmp_path, name):
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    module = importlib.import_module(f"sdcp.cache.{name}_pb2")
    protoc(name, f"--descriptor_set_out={tmp_path / 'set'}")
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = list(fresh.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")
    assert FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) == fresh


@pytest.mark.parametrize("name", NAMES)
def test_generated_code_pins_no_runtime(name):
    assert "runtime_version" not in generated(name).read_text()


if __name__ == "__main__":
    for name in NAMES:
        regenerate(name)
