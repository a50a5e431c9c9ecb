"""Each fuzz target on its seeds and on seeded mutations of them, without coverage."""

import importlib
import random

import pytest

MUTATIONS = {
    "anthropic_bodies": 500,
    "batch_files": 60,
    "gguf_files": 200,
    "messages": 3000,
    "objects": 1000,
    "q_rows": 1000,
    "records": 30,
    "references": 3000,
    "requests": 60,
    "responses_bodies": 50,
}


def mutated(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randint(1, len(data)), chance.randint(0, 2)
        data[at : at + chance.choice([size, 1])] = chance.randbytes(size)
    return bytes(data)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_target_accepts_some_inputs_refuses_others_and_never_fails(name, tmp_path):
    module = importlib.import_module(f"tests.fuzz.targets.{name}")
    seeds, chance = list(module.seeds()), random.Random(0)
    inputs = seeds + [mutated(chance.choice(seeds), chance) for _ in range(MUTATIONS[name])]
    with module.target(tmp_path) as check:
        assert {check(data) for data in inputs} == {True, False}
