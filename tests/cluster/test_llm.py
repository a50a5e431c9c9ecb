import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import sdcp
from sdcp import LLM, AsyncLLM, Params, SdcpError, Settings, Source
from tests.support.commands import until
from tests.support.slow_engine import SLOW
from tests.support.tiny_models import assert_greedy

PARAMS = Params(max_tokens=24, ignore_eos=True)


def test_every_public_name_resolves():
    assert [getattr(sdcp, name).__name__ for name in sdcp.__all__] == sdcp.__all__
    assert not hasattr(sdcp, "Missing")


def test_each_form_of_prompt(target):
    with LLM(target) as llm:
        raw = llm.generate("hi", PARAMS, raw=True)
        assert_greedy(target, list(b"hi"), raw.token_ids)
        assert llm.generate(list(b"hi"), PARAMS).token_ids == raw.token_ids
        chat = llm.generate([{"role": "user", "content": "hi"}], PARAMS)
        assert "".join(delta.text for delta in llm.stream("hi", PARAMS)) == chat.text != raw.text
        with ThreadPoolExecutor(4) as threads:
            texts = threads.map(lambda _: llm.generate("hi", PARAMS).text, range(8))
        assert set(texts) == {chat.text}
        for prompt, cause in [("", "empty"), (["a", "b"], "token ids"), ([999], "999"), (3, "int")]:
            with pytest.raises(SdcpError, match=cause):
                llm.generate(prompt)
    with pytest.raises(SdcpError, match="not running"):
        llm.generate("hi")


async def test_a_drafter_of_ones_own(target):
    async with AsyncLLM(target, "none") as llm:
        plain = await llm.generate([1, 2], PARAMS)
    answer = [1, 2, *plain.token_ids]
    oracle = Source.without_model("oracle", propose=lambda seen, m: answer[len(seen) :][:m])
    async with AsyncLLM(target, oracle, Settings(always_speculate=True)) as llm:
        drafted = await llm.generate([1, 2], PARAMS)
    assert drafted.token_ids == plain.token_ids
    assert (plain.drafted, plain.rounds) == (0, 24)
    assert drafted.accepted == drafted.drafted > drafted.rounds


async def test_the_suffix_drafter_follows_a_response_format(target):
    def asking_for(schema):
        return Params(response_format={"type": "json_schema", "json_schema": {"schema": schema}})

    async with AsyncLLM(target, "suffix", Settings(always_speculate=True)) as llm:
        result = await llm.generate("hi", asking_for({"const": {"quick": "brown fox"}}))
        with pytest.raises(SdcpError, match="response_format cannot be enforced: Invalid type"):
            await llm.generate("hi", asking_for({"type": "word"}))
    assert (result.text, result.finish_reason) == ('{"quick": "brown fox"}', "stop")
    assert result.accepted == result.drafted > 15


def test_a_cluster_that_is_never_closed_leaves_nothing(shell, target):
    settings = "sdcp.config.load.load(None, os.environ)"
    code = f"import os, sdcp.config.load; llm = sdcp.LLM({target!r}, settings={settings})"
    process = shell.python("-c", f"{code}; deltas = llm.stream('hi'); next(deltas)")
    assert process.communicate() == ("", "")
    assert process.returncode == 0 and not shell.leftovers()


def test_ctrl_c_while_loading_cleans_up(shell, target):
    (shell.brakes / "loading").touch()
    engine = f"sdcp.config.settings.EngineSettings(factory={SLOW!r})"
    # A background job, as the tests may be, passes on that SIGINT is ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"import sdcp.cluster; sdcp.LLM({target!r}, settings=sdcp.Settings(engine={engine}))"
    process = shell.python("-c", code)
    until((shell.brakes / "began").exists, "the engine")
    assert shell.leftovers()
    process.send_signal(signal.SIGINT)
    until(lambda: not shell.leftovers(), "the folder to go")
    (shell.brakes / "loading").unlink()
    assert process.communicate()[1].endswith("KeyboardInterrupt\n")
