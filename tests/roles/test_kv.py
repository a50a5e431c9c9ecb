"""KV that is reused or loaded gives the output of KV that is computed, on a real tiny model."""

import json
import os
import struct
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from sdcp.protocol.refs import base64url
from sdcp.router.request import OPEN_SCOPE
from sdcp.runner.kv_pages import PageFormat
from tests.support import toy
from tests.support.cache import until
from tests.support.kv import PROMPT, REQUEST, answer, counted, published
from tests.support.rig import Rig, read, sent
from tests.support.tiny_models import tiny_model

FIXTURE = Path(__file__).parents[1] / "fixtures" / "kv-page-v1.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=1024)


async def test_a_prefix_is_computed_once_in_a_scope_and_shared_with_no_other(rig, folder):
    await rig.router()
    scorer = counted(folder)
    verifier = await rig.verifier(scorer)
    cold, cached = await answer(rig)
    assert (cached, scorer.computed) == (0, 150 + 39)
    assert await answer(rig) == (cold, 144)
    assert scorer.computed == 150 + 6 + 2 * 39
    assert (await answer(rig, [*PROMPT[:70], 1, *PROMPT[71:]]))[1] == 64
    assert await answer(rig, scope=b"another API key.") == (cold, 0)
    await until(lambda: verifier.metric("sdcp_kv_blocks_used") == 0)


def with_snapshots(scorer):
    """Stands in for an engine on a device, whose blocks leave it only through `Snapshots`."""
    read, size = scorer.read_block, scorer.block_bytes

    def snapshot_blocks(keys):
        copy = memoryview(bytearray(len(keys) * size))
        for index, key in enumerate(keys):
            read(key, copy[index * size :][:size])
        return lambda out: out.__setitem__(slice(None), copy)

    scorer.snapshot_blocks, scorer.read_block = snapshot_blocks, pytest.fail
    return scorer


@pytest.mark.parametrize("snapshots", [False, True])
async def test_6_1_kv_is_loaded_on_open_by_a_verifier_that_never_saw_the_prompt(
    rig, folder, snapshots
):
    await rig.router()
    first = await rig.verifier(with_snapshots(counted(folder)) if snapshots else counted(folder))
    cold, _ = await answer(rig)
    await published(first, 5)
    await first.kill()
    await rig.verifier(scorer := counted(folder))
    assert await answer(rig) == (cold, 128)
    assert scorer.computed == 22 + 39
    assert (await answer(rig, scope=b"another API key."))[1] == 0


async def test_6_9_a_failover_resumes_from_target_kv_and_a_new_drafter_from_draft_kv(rig, folder):
    await rig.router()
    first = await rig.verifier(counted(folder))
    old_drafter = await rig.drafter(counted(folder, dtype="int8"), suffix=False)
    cold, _ = await answer(rig, max_tokens=600, scope=b"an undisturbed 1")
    pages = [node.metric("sdcp_kv_pages_published") for node in (first, old_drafter)]
    generation = await rig.generate(PROMPT, **REQUEST | {"max_tokens": 600})
    new = {}

    async def kill():
        await published(first, pages[0] + 6)
        await published(old_drafter, pages[1] + 6)
        await first.kill()
        await old_drafter.kill()
        new["drafter"] = await rig.drafter(counted(folder, dtype="int8"), suffix=False)
        new["verifier"] = await rig.verifier(counted(folder))

    assert await read(generation, {80: kill}) == cold[0]
    assert [chunk.logprobs async for chunk in generation] == [cold[1]]
    [opening] = sent(new["verifier"], "POST", "sessions")
    assert f"/scopes/{base64url(OPEN_SCOPE)}/target_kv-" in opening["resume"]["target_kv"]
    assert all(node.metric("sdcp_kv_pages_loaded") >= 6 for node in new.values())
    assert "/draft_kv-" in sent(first, "POST", "proposals")[-1][0]["draft_kv"]


@pytest.mark.parametrize("fault", ["payload", "header", "short", "swapped", "late", "gone"])
async def test_a_page_that_is_damaged_late_or_missing_is_recomputed(rig, folder, tmp_path, fault):
    class Spoiling:
        def __init__(self, cache):
            self._cache, self._paths = cache, []

        def __getattr__(self, name):
            return getattr(self._cache, name)

        async def locate(self, ref):
            number = len(self._paths)
            self._paths.append(None)
            path = self._paths[number] = await self._cache.locate(ref)
            if number != 1:
                return path
            if fault == "late":
                await until(lambda: False)
            data = bytearray(Path(self._paths[0] if fault == "swapped" else path).read_bytes())
            if fault in ("payload", "header"):
                data[-1 if fault == "payload" else 60] ^= 1
            if fault != "gone":
                (tmp_path / "spoilt").write_bytes(data[:-4] if fault == "short" else data)
            return str(tmp_path / "spoilt")

    await rig.router()
    first = await rig.verifier(counted(folder))
    cold, _ = await answer(rig)
    await published(first, 5)
    await first.kill()
    second = await rig.verifier(counted(folder), wrap_cache=Spoiling, kv_wait_s=1.0)
    assert await answer(rig) == (cold, 0 if fault == "late" else 32)
    assert second.metric("sdcp_kv_pages_rejected") == (fault not in ("late", "gone"))


@pytest.mark.parametrize("other", ["weights", "dtype"])
async def test_pages_of_another_model_or_dtype_are_not_used(rig, folder, other):
    await rig.router()
    first = await rig.verifier(counted(folder))
    await answer(rig)
    await published(first, 5)
    await first.kill()
    if other == "weights":
        rig.card = toy.card("other weights")
    await rig.verifier(counted(folder, dtype="bfloat16" if other == "dtype" else "auto"))
    assert (await answer(rig))[1] == 0


async def test_the_router_prefers_the_verifier_that_holds_the_prefix(tmp_path, folder):
    async with Rig(tmp_path) as rig:
        await rig.router()
        verifiers = [await rig.verifier(toy.ToyScorer(vocab=256, delay_s=0.01)) for _ in range(2)]
        shared = PROMPT * 4
        for ending in range(3):
            await rig.generate([*shared, ending])
        assert [len(sent(node, "POST", "sessions")) for node in verifiers] in ([3, 0], [0, 3])
        await rig.generate(shared, scope=b"another API key.")
        assert all(sent(node, "POST", "sessions") for node in verifiers)


def test_a_version_1_page_still_opens_and_is_a_safetensors_file():
    pages = PageFormat(bytes(range(32)), "a layout", 64)
    data = FIXTURE.read_bytes()
    assert pages.is_sound(memoryview(data), b"p" * 32)
    assert not pages.is_sound(memoryview(data), b"q" * 32)
    assert load_file(FIXTURE)["kv"].tobytes() == pages.payload(memoryview(data)) == bytes(range(64))
    (length,) = struct.unpack_from("<Q", data)
    assert json.loads(data[8 : 8 + length])["__metadata__"]["format"] == "sdcp-kv-1"


async def test_pages_that_wait_for_the_engine_leave_file_descriptors_over(rig, folder, monkeypatch):
    await rig.router()
    first = await rig.verifier(counted(folder))
    cold, _ = await answer(rig)
    await published(first, 5)
    await first.kill()
    second = await rig.verifier(counted(folder))
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 8 if name == "SC_OPEN_MAX" else sysconf(name))
    assert (await answer(rig))[0] == cold
    assert second.metric("sdcp_kv_pages_loaded") <= 2
    await until(lambda: not second.role._kv._mapped)
