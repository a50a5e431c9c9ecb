import json

import numpy as np
import pytest

from sdcp.models import Checkpoint, ModelError


def test_tensors_are_found_in_every_shard(sharded):
    checkpoint = Checkpoint(sharded)
    values = {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}
    np.testing.assert_equal(values, {"weight": np.arange(64), "bias": np.ones(4)})
    assert checkpoint.dtype == "float32"


def test_a_model_without_weights_has_a_configuration_but_no_digest(folder):
    (folder / "model.safetensors").unlink()
    checkpoint = Checkpoint(folder)
    assert (checkpoint.vocab, checkpoint.context, checkpoint.tensors) == (320, None, {})
    with pytest.raises(ModelError, match="only safetensors is read"):
        checkpoint.digest()


def test_the_sizes_of_a_text_model_win_over_those_around_it(folder):
    config = {"vocab_size": 1, "n_positions": 64, "text_config": {"vocab_size": 320}}
    (folder / "config.json").write_text(json.dumps(config))
    assert (Checkpoint(folder).vocab, Checkpoint(folder).context) == (320, 64)
