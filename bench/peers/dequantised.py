"""A GGUF file's weights in a float32 model of transformers, read without any code of sdcp's."""

from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from transformers.initialization import no_init_weights

from sdcp.errors import SdcpError


def load(file: Path) -> Any:
    """The model, dequantised by the gguf package. It takes four bytes a weight."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.tie_weights()
    reader = gguf.GGUFReader(file)
    family = reader.fields["general.architecture"].contents()
    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[family], config.num_hidden_layers)
    weights = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): weight
        for name, weight in model.named_parameters()
    }
    if odd := weights.keys() ^ {tensor.name for tensor in reader.tensors}:
        raise SdcpError(f"transformers and {file} do not both have {min(map(str, odd))}")
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for tensor in reader.tensors:
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if family == "llama" and (count := heads.get(tensor.name.split(".")[-2])):
            # The file has each head's rotary pairs side by side, and transformers in two halves.
            values = values.view(count, -1, 2, *values.shape[1:]).transpose(1, 2).flatten(0, 2)
        weights[tensor.name].data = values
    return model
