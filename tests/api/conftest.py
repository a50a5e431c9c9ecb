import pytest

from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.serving import Cluster
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer


@pytest.fixture
def scorer():
    return ToyScorer(vocab=TOKENIZER_SIZE)


@pytest.fixture
async def toy(rig, scorer, tmp_path):
    """A cluster on the toy model, for 16 sessions."""
    save_tokenizer(tmp_path)
    router, verifier = (await rig.router(max_sessions=16)).role, await rig.verifier(scorer)
    return Cluster(rig, router, verifier, ServedModel(rig.target, Tokenizer.load(tmp_path)))
