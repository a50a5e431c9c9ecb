"""Jobs on a real router and the toy model, driven as an API would, with a note of its own."""

import json
from contextlib import closing
from typing import NamedTuple

import pytest

from sdcp.frontend.completion import ServedModel
from sdcp.frontend.events import Finish
from sdcp.frontend.jobs import Jobs, ShuttingDown
from sdcp.frontend.keys import Key
from sdcp.frontend.params import Params
from sdcp.frontend.prepare import Preparer
from sdcp.frontend.request import Request
from sdcp.frontend.tenants import Caller, Tenant
from sdcp.models import Tokenizer
from sdcp.router.request import UnknownSession
from tests.support.rig import Rig
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer, rounded

ONE, TWO = (Caller(Tenant(Key(name, name), 0)) for name in ("one", "two"))
REQUEST = Request([[4, 5], [6]], Params(max_tokens=9, ignore_eos=True, temperature=1, seed=3), n=2)


class Note(NamedTuple):
    others: list
    reading: None = None

    def request(self):
        return REQUEST


def encode_note(others):
    return json.dumps(others).encode()


def decode_note(stored):
    return Note(json.loads(stored))


async def ignore(*_):
    pass


@pytest.fixture
async def front(tmp_path):
    """The jobs of a router, and `REQUEST` as prepared for it."""
    save_tokenizer(tmp_path)
    async with Rig(tmp_path) as rig:
        router = (await rig.router()).role
        await rig.verifier(ToyScorer(vocab=TOKENIZER_SIZE))
        preparer = Preparer(router, [ServedModel(rig.target, Tokenizer.load(tmp_path))], 4)
        yield Jobs(preparer), await preparer.prepare(lambda: REQUEST)
        preparer.close()


async def test_every_choice_ends_with_a_finish_and_a_prompt_counts_once(front):
    jobs, prepared = front
    last = {}

    async def take(index, _delta, events):
        last[index] = events[-1:]

    async with jobs.start(prepared, ONE) as job:
        assert (jobs.find(job.id, ONE), jobs.find(job.id, TWO)) == (job, None)
        await job.run(take, 0)
    assert last == {index: [Finish("length")] for index in range(4)}
    assert job.usage() == (3, 0, 36) and jobs.find(job.id, ONE) is None


async def test_its_caller_adopts_a_resumable_job_and_gets_the_same_output(front):
    jobs, prepared = front
    async with jobs.start(prepared, ONE, encode_note) as first:
        await first.run(ignore, 0)
    with pytest.raises(UnknownSession):
        async with jobs.adopt(first.id, TWO, decode_note):
            pass
    async with jobs.adopt(first.id, ONE, decode_note) as (second, note):
        assert [len(delta.token_ids) async for delta in second.completions[2].skip(5)] == [5]
        await second.run(ignore, 0)
    assert note.others == [completion.id for completion in first.completions[1:]]
    assert [each.text for each in second.completions] == [each.text for each in first.completions]
    assert second.usage() == first.usage()


async def test_an_abort_ends_the_running_jobs_and_refuses_new_ones(front):
    jobs, prepared = front
    async with jobs.start(prepared, ONE) as job:
        jobs.abort()
        with pytest.raises(ShuttingDown):
            await job.run(ignore, 0)
    with pytest.raises(ShuttingDown):
        async with jobs.start(prepared, ONE):
            pass


@pytest.mark.parametrize("note", [None, encode_note])
async def test_all_choices_get_one_precision(rig, tmp_path, note):
    save_tokenizer(tmp_path)
    router = (await rig.router()).role
    for precision in ("stored", "int8"):
        await rig.verifier(rounded(precision, vocab=TOKENIZER_SIZE, delay_s=0.01))
    preparer = Preparer(router, [ServedModel(rig.target, Tokenizer.load(tmp_path))], 4)
    with closing(preparer):
        prepared = await preparer.prepare(lambda: REQUEST)
        async with Jobs(preparer).start(prepared, ONE, note) as job:
            assert len({each.generation.session.verifier for each in job.completions}) == 1
