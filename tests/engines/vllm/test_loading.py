"""What happens before vLLM loads any weights."""

import json

import pytest

from tests.engines import checkpoints

pytestmark = [pytest.mark.full, pytest.mark.vllm]

# Configures an engine for each list of arguments, and notes every address that Python connects to.
CONFIGURE = """
import dataclasses, json, sys
from pathlib import Path
reached = []
sys.addaudithook(lambda event, args: event == "socket.connect" and reached.append(args[1]))
from sdcp.engine.base import EngineOptions
from sdcp.engine.spec import EngineSpec
from sdcp.engine.vllm import load
from sdcp.errors import SdcpError
from sdcp.models import describe
from sdcp.models.adapters import Adapter
load.prepare()
from sdcp.engine.vllm import arguments
from vllm.usage.usage_lib import is_usage_stats_enabled
from vllm.utils.network_utils import get_ip

adapter = Adapter("tuned", Path("lora"), bytes(32), 12)
card = dataclasses.replace(describe(sys.argv[1]), adapters=(adapter,))

def outcome(args):
    try:
        config = arguments.configure(EngineSpec(card, EngineOptions(), args=args), True)
    except SdcpError as error:
        return str(error)
    return [config.scheduler_config.max_num_seqs, arguments.describe(config)]

outcomes = [outcome(args) for args in json.loads(sys.argv[2])]
print(json.dumps([outcomes, is_usage_stats_enabled(), get_ip(), reached]))
"""


def test_arguments_pass_through_and_nothing_is_reported_or_probed(vllm, dense):
    checkpoints.adapter(vllm.folder / "lora", dense, 1, 12)
    refused = {
        "--no-such-thing": "unrecognized arguments: --no-such-thing",
        "--max-num-seqs=many": "invalid",
        "--data-parallel-size=2": "--data-parallel-size cannot be used",
        "--async-scheduling": "--async-scheduling cannot be used",
        '--speculative-config={"method": "ngram"}': "--speculative-config cannot be used",
        "--distributed-executor-backend=ray": "must be mp",
    }
    lists = [
        ["--max-num-batched-tokens=2048"],
        ["--max-num-seqs 3", "--dtype=bfloat16"],
        *([arg] for arg in refused),
    ]
    for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_HOST_IP"):
        vllm.environ.pop(name, None)
    out, errors = vllm.python("-c", CONFIGURE, dense, json.dumps(lists)).communicate()
    assert out, errors
    (plain, changed, *refusals), reports, address, reached = json.loads(out.splitlines()[-1])
    assert plain[0] == 2048 // 9 and changed == [3, "vllm cpu bfloat16"]
    for wanted, refusal in zip(refused.values(), refusals, strict=True):
        assert wanted in refusal
    assert (reports, address, reached) == (False, "127.0.0.1", [])


CONTEXTS = """
import json, sys
from pathlib import Path
from sdcp.cluster.engine_choice import choose
from sdcp.config.settings import EngineSettings
from sdcp.engine.base import EngineOptions
from sdcp.engine.spec import EngineSpec
from sdcp.engine.vllm import load
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, describe
load.prepare()
from sdcp.engine.vllm import arguments

def context(cap):
    spec = EngineSpec(describe(sys.argv[1]), EngineOptions(max_model_len=cap))
    config = arguments.configure(spec, True)
    return [config.model_config.max_model_len, arguments.describe(config)]

def engine(architecture):
    config = {"model_type": "unheard_of", "architectures": [architecture]}
    Path("config.json").write_text(json.dumps(config))
    try:
        return choose(Checkpoint(Path()), EngineSettings())
    except SdcpError as error:
        return str(error)

print(json.dumps([context(0), context(100), engine("LlamaForCausalLM"), engine("Unheard")]))
"""


def test_the_context_and_the_architecture_follow_from_the_configuration(vllm, tmp_path):
    folder = checkpoints.dense(
        tmp_path / "yarn", context=32, rope_parameters=dict(checkpoints.YARN)
    )
    out, errors = vllm.python("-c", CONTEXTS, folder).communicate()
    assert out, errors
    *found, refusal = json.loads(out.splitlines()[-1])
    assert found == [[128, "vllm cpu float32"], [100, "vllm cpu float32"], "vllm"]
    assert "neither transformers nor vLLM knows" in refusal
