"""llama.cpp's converter, quantiser and tokenizer, which `.ci/converter` and `.ci/servers` install.

None of them uses the network.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import installed

CONVERTER = Path(__file__).parents[2] / "target/converter"
# One process converts every folder, since importing torch takes longer than a tiny model does.
# The converter knows a pre-tokenizer by a hash of a published model's tokens, so for a tiny
# vocabulary it is told the name.
_CONVERT_EACH = """
import sys, convert_hf_to_gguf
from conversion.base import TextModel
by_hash = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, t: by_hash(self, t) if len(t) > 1000 else "qwen2"
for folder in sys.argv[1:]:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    convert_hf_to_gguf.main()
"""


def _run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def convert(folders):
    """Writes each model's folder as FOLDER.gguf, in float32."""
    assert CONVERTER.is_dir(), "the converter is not installed: run .ci/converter"
    environ = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    _run(sys.executable, "-c", _CONVERT_EACH, *folders, cwd=CONVERTER, env=environ)


def quantise(source, kind):
    """Returns a new file beside `source`, of a type such as Q4_K_M."""
    path = source.with_name(f"{source.stem}-{kind}.gguf")
    _run(installed("llama-quantize"), source, path, kind, 1)
    return path


def split(source, prefix, *flags):
    _run(installed("llama-gguf-split"), "--split", *flags, source, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*.gguf"))


def tokenize(path, text):
    """The tokens of a plain prompt, and the tokens that end generation."""
    flags = ["--model", path, "--ids", "--stdin", "--no-escape"]
    done = _run(installed("llama-tokenize"), *flags, input=text.encode())
    stops = re.findall(rb"EOG token +=  *(\d+)", done.stderr)
    return json.loads(done.stdout), tuple(sorted(map(int, stops)))
