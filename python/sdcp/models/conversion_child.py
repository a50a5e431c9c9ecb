"""Has transformers build a tokenizer from a model's files. It runs as a script, without torch."""

import json
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any


def build(files: Mapping[str, bytes]) -> dict[str, Any]:
    """What `AutoTokenizer` makes of a folder with only these files, or its `refusal`."""
    try:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory(prefix="sdcp-tokenizer-") as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            made = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, mistral_format=False
            )
        if not hasattr(made, "backend_tokenizer"):
            return {"refusal": f"{type(made).__name__} has no form in the tokenizers package"}
        backend = made.backend_tokenizer
        if backend.get_vocab_size() == len(backend.get_added_tokens_decoder()):
            return {"refusal": f"{type(made).__name__} finds no vocabulary in these files"}
        return {
            "backend": backend.to_str(),
            "named": made.special_tokens_map,
            "splits_special": bool(made.split_special_tokens),
        }
    except Exception as error:  # each tokenizer class fails in its own way
        return {"refusal": f"{type(error).__name__}: {error}"}


def main() -> None:
    # Transformers imports these if it finds them, which takes seconds and hundreds of megabytes.
    for name in ("torch", "mistral_common"):
        sys.modules[name] = None  # type: ignore[assignment]
    os.environ.update(HF_HUB_OFFLINE="1", TIKTOKEN_CACHE_DIR="")
    with redirect_stdout(sys.stderr):
        answer = build(pickle.load(sys.stdin.buffer))
    sys.stdout.buffer.write(json.dumps(answer).encode())
    sys.stdout.flush()
    os._exit(0)  # unloading transformers takes a further tenth of the time


if __name__ == "__main__":
    main()
