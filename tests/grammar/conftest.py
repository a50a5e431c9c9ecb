import pytest

from sdcp.grammar.compiler import load_grammar_tokenizer
from sdcp.models import Tokenizer
from tests.support import json_toy


@pytest.fixture(scope="session")
def json_card(tmp_path_factory):
    return json_toy.card(tmp_path_factory.mktemp("json-toy"))


@pytest.fixture(scope="session")
def tokenizer(json_card):
    return Tokenizer.load(json_card.folder)


@pytest.fixture(scope="session")
def grammar_tokenizer(json_card):
    return load_grammar_tokenizer(json_card.folder)
