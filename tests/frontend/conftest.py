from functools import cache

import pytest

from sdcp.models import Tokenizer
from tests.frontend.chat.families import FAMILIES, save_tokenizer


@pytest.fixture(scope="session")
def tokenizer_of(tmp_path_factory):
    """Gives the tokenizer with a family's template, or with any other."""
    folder = cache(lambda markers: save_tokenizer(tmp_path_factory.mktemp(markers), markers))

    @cache
    def load(template, markers="special"):
        source = FAMILIES[template].template if template in FAMILIES else template
        return Tokenizer.load(folder(markers), source)

    return load
