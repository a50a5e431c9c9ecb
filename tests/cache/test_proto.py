"""The committed code matches proto/cache.proto. Run this file as a script to regenerate it."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "python/sdcp/cache/cache_pb2.py"


def protoc(*outputs):
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-Isdcp/cache={ROOT / 'proto'}"]
    subprocess.run([*command, *outputs, "sdcp/cache/cache.proto"], check=True)


def regenerate():
    protoc(f"--python_out={ROOT / 'python'}", f"--pyi_out={ROOT / 'python'}")
    # protoc pins its own release as the oldest runtime. What remains is a descriptor and the
    # builder calls, which are the same in every release that we support.
    pin = r"^_runtime_version\.Validate.*?^\)\n|^[^\n]*(runtime_version|Python Version)[^\n]*\n"
    GENERATED.write_text(re.sub(pin, "", GENERATED.read_text(), flags=re.M | re.S))
    stub = GENERATED.with_suffix(".pyi")
    stub.write_text('# mypy: disable-error-code="type-arg"\n' + stub.read_text())


def test_generated_code_is_current(tmp_path):
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    from sdcp.cache import cache_pb2

    protoc(f"--descriptor_set_out={tmp_path / 'set'}")
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = list(fresh.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")
    assert FileDescriptorProto.FromString(cache_pb2.DESCRIPTOR.serialized_pb) == fresh


def test_generated_code_pins_no_runtime():
    assert "runtime_version" not in GENERATED.read_text()


if __name__ == "__main__":
    regenerate()
