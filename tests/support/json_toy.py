"""A small tokenizer whose tokens straddle JSON's punctuation, for the toy model. Needs no torch."""

import json
from dataclasses import replace

import tokenizers

from sdcp.models import Tokenizer
from tests.support import tiny_tokenizer, toy
from tests.support.schemas import SCHEMAS

VOCAB = 448  # wider than the tokenizer, as real models' logits are


def card(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=tiny_tokenizer.SPECIAL_TOKENS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(map(json.dumps, SCHEMAS.values()), trainer)
    tiny_tokenizer.save_tokenizer(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return replace(toy.card(), folder=folder, tokenizer=Tokenizer.load(folder).digest)


def scorer(**options):
    return toy.ToyScorer(**{"vocab": VOCAB, **options})
