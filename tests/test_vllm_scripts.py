"""What a script or a command that was written for vLLM brings along."""

import asyncio
import itertools
import json
import logging
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from loopserve import (
    AsyncLLM,
    CheckpointError,
    ConfigError,
    EngineStateError,
    InvalidRequestError,
    SamplingParams,
    TextPrompt,
    sampling_params,
)
from loopserve.cli import main
from loopserve.cli.options import EngineFlags
from loopserve.config import EngineConfig
from loopserve.inputs import TokensPrompt
from loopserve.settings import vllm_arguments
from tests.checkpoints import DEMO
from tests.driving import assert_same

SUM, WORKING = "96+149-30=", "245-30=215"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}</>{% endfor %}{{ '<a>' * add_generation_prompt }}"
)
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is "}]


def greedy(llm, prompt=SUM, **settings):
    return llm.generate(prompt, SamplingParams(temperature=0, **settings))[0].outputs[0]


@pytest.mark.parametrize(
    ("kind", "table"), [(EngineConfig, vllm_arguments.ENGINE), (SamplingParams, vllm_arguments.SAMPLING)]
)
def test_each_argument_of_the_table_changes_nothing_or_is_refused(kind, table):
    for name, accepted in table.items():
        for value in (None, *(accepted if accepted is not None else (True, 4))):
            assert kind(**{name: value}) == kind()
        if accepted is not None:
            with pytest.raises(ValueError, match=f"{name} is not supported, except as None"):
                kind(**{name: "other"})
    assert EngineConfig(model="a/b", tokenizer="a/b").model == "a/b"


def test_an_unknown_option_names_the_nearest_and_is_still_a_type_error(make_llm):
    with pytest.raises(ConfigError, match=r"no option 'max_model_length'\. Did you mean 'max_model_len'") as caught:
        make_llm(max_model_length=8)
    assert isinstance(caught.value, TypeError)
    with pytest.raises(InvalidRequestError, match="Did you mean 'max_tokens'") as caught:
        SamplingParams(max_new_tokens=8)
    assert isinstance(caught.value, TypeError)


def test_a_serve_command_is_read(monkeypatch, capsys):
    pytest.importorskip("fastapi")
    seen = []

    def load(flags):
        seen.append(EngineConfig(**flags.arguments()))
        raise ConfigError("stop here")

    monkeypatch.setattr(EngineFlags, "load", load)
    flags = "--port 0 --trust-remote-code -tp 1 --max_model_len 99 --block-size 16 --cpu-offload-gb 0 --seed 3"
    for more in ("--generation-config auto", "--quantization awq"):
        with pytest.raises(SystemExit):
            main(["serve", "demo", *flags.split(), *more.split()])
    assert seen == [EngineConfig(max_model_len=99, seed=3, generation_config="auto")]
    assert 'quantization must be None or "int8"' in capsys.readouterr().err


def test_vllms_ways_to_ask_for_a_default():
    names = "seed max_num_seqs max_num_batched_tokens enable_prefix_caching enforce_eager async_scheduling"
    assert EngineConfig(**dict.fromkeys(names.split()), max_model_len=-1) == EngineConfig()
    assert EngineConfig(max_model_len="auto", seed=3) == EngineConfig(seed=3)
    with pytest.raises(ConfigError, match="max_model_len must be"):
        EngineConfig(max_model_len=-2)


def test_counts_with_suffixes_and_vllms_key_variable(monkeypatch, capsys, caplog):
    pytest.importorskip("fastapi")
    seen = []

    def load(flags):
        seen.append(EngineConfig(**flags.arguments()).max_model_len)
        raise ConfigError("stop here")

    monkeypatch.setattr(EngineFlags, "load", load)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.delenv("LOOPSERVE_API_KEY", raising=False)
    flags = "serve demo --port 0 --uvicorn-log-level warning --max-num-batched-tokens 8K --max-model-len"
    for length in ("32k", "32K", "25.6k", "1M", "auto", "-1", "many", "9 --api-key own"):
        with pytest.raises(SystemExit):
            main(f"{flags} {length}".split())
        errors = capsys.readouterr().err + caplog.text
        caplog.clear()
        assert ("the key in VLLM_API_KEY" in errors) == ("own" not in length) and "secret" not in errors
        assert ("max_model_len must be" in errors) == (length == "many")
    assert seen == [32000, 32768, 25600, 2**20, None, None, 9]


def test_vllms_keywords_of_a_call_change_nothing_or_are_refused(make_llm):
    llm, params = make_llm(offload_group_size=0, gpu_memory_utilization=None), SamplingParams(temperature=0)
    neutral = {"priority": None, "tokenization_kwargs": {}, "mm_processor_kwargs": None}
    for call, prompt in ((llm.generate, SUM), (llm.chat, CHAT[:1])):
        assert call(prompt, params, **neutral)[0].outputs[0].text == call(prompt, params)[0].outputs[0].text
        with pytest.raises(InvalidRequestError, match="tokenization_kwargs is not supported"):
            call(prompt, tokenization_kwargs={"add_special_tokens": False})
        with pytest.raises(TypeError, match="no option 'temperature'"):
            call(prompt, temperature=0)
    assert llm.reset_prefix_cache(reset_running_requests=False, reset_connector=True)
    with pytest.raises(InvalidRequestError, match="reset_running_requests is not supported"):
        llm.reset_prefix_cache(reset_running_requests=True)
    llm.sleep(1, mode="abort", reset_connector=True)
    assert llm.wake_up()
    llm.engine.add_request("open", SUM)
    with pytest.raises(ConfigError, match="while requests are open"):
        llm.sleep(mode="abort")
    llm.engine.abort_request("open")


def test_vllms_forms_of_prompts_and_tools(make_llm):
    llm, ids = make_llm(), list(SUM.encode())
    params = sampling_params.SamplingParams(temperature=0, stop="=")
    (clone := params.clone()).stop.append("-")
    results = llm.generate([TextPrompt(prompt=SUM), TokensPrompt(prompt_token_ids=ids)], params)
    results += llm.generate(SUM, clone)
    assert [result.outputs[0].text for result in results] == ["245-30", "245-30", "245"]
    options = {"chat_template": "{{ tools[0].function.name }}{{ end }}", "chat_template_kwargs": {"end": "!"}}
    options |= {"tools": [{"type": "function", "function": {"name": "add"}}], "tool_choice": "none"}
    assert llm.chat(CHAT, SamplingParams(max_tokens=1), **options)[0].prompt == "add!"
    with pytest.raises(InvalidRequestError, match="chat_template_content_format"):
        llm.chat(CHAT, chat_template_content_format="openai")


@pytest.fixture
def read_serve(monkeypatch):
    """Gives the model and the settings with which a command would start."""
    pytest.importorskip("fastapi")
    seen = []
    monkeypatch.setattr(
        EngineFlags, "load", lambda flags: nullcontext(SimpleNamespace(engine=flags.given.get("model")))
    )
    monkeypatch.setattr("loopserve.server.lifecycle.run", lambda model, settings, _: seen.append((model, settings)))

    def read(flags):
        with pytest.raises(SystemExit):
            main(["serve", "--port", "0", *flags.split()])
        return seen.pop()

    return read


def test_disable_log_stats_hides_only_the_line_on_throughput(read_serve, make_llm, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("loopserve.engine.stats"), "disabled", False)
    monkeypatch.setattr("loopserve.engine.log.time", SimpleNamespace(monotonic=itertools.count(0, 4).__next__))
    for flags, has_line in (("", True), ("--disable-log-stats", False)):
        read_serve(flags)
        caplog.clear()
        with caplog.at_level("INFO", "loopserve"):
            greedy(make_llm())
        assert "Loaded" in caplog.text and ("tokens/s" in caplog.text) == has_line


def test_vllms_key_variable_closes_the_server(read_serve, monkeypatch):
    monkeypatch.delenv("LOOPSERVE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert read_serve("")[1].api_key is None
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert [read_serve(flags)[1].api_key for flags in ("", "--api-key flag")] == ["theirs", "flag"]
    monkeypatch.setenv("LOOPSERVE_API_KEY", "ours")
    assert read_serve("")[1].api_key == "ours"


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("m --served-model-name a b c --seed 1", "abc"),
        ("--served_model_name a b --model m", "ab"),
        ("--served-model-name a b --seed 1 m", "ab"),
        ("--served-model-name a m", "a"),
        ("--served-model-name b --served-model-name a m --served-model-alias c", "ac"),
    ],
)
def test_several_served_names_are_told_from_the_model(read_serve, flags, names):
    model, settings = read_serve(flags)
    assert (model, [settings.served_model_name, *settings.served_model_alias]) == ("m", [*names])


def test_string_keys_in_logit_bias(make_llm):
    assert greedy(make_llm(), logit_bias={"55": 100}, max_tokens=2).text == "77"


def test_arguments_that_vllm_has_retired_are_refused(make_llm):
    with pytest.raises(ConfigError, match="no option 'swap_space'"):
        EngineConfig(swap_space=4)
    with pytest.raises(InvalidRequestError, match="no option 'guided_decoding'"):
        SamplingParams(guided_decoding={"regex": "a"})
    with pytest.raises(InvalidRequestError, match="no option 'prompt_token_ids'"):
        make_llm().generate("label", prompt_token_ids=[1, 2])


def test_the_log_of_requests_is_taken_only_where_it_changes_nothing():
    assert EngineConfig(enable_log_requests=False) == EngineConfig()
    with pytest.raises(ConfigError, match=r"enable_log_requests is not supported.*got True\. Leave it out"):
        EngineConfig(enable_log_requests=True)


def test_a_lora_request_names_what_to_use(make_llm):
    async def ask(engine):
        async with AsyncLLM.from_engine(engine) as served:
            await anext(served.generate(SUM, lora_request=object()))

    llm = make_llm()
    for call in (lambda: llm.chat(CHAT, lora_request=object()), lambda: asyncio.run(ask(llm.engine))):
        with pytest.raises(InvalidRequestError, match="adapter's folder"):
            call()


def test_sleep_and_wake_up(make_llm):
    llm = make_llm(device="simulated", trust_remote_code=True, enable_sleep_mode=True)
    llm.sleep()
    assert not any(region.resident for region in llm.engine.worker.regions)
    llm.wake_up(["weights"])
    assert llm.engine.is_suspended
    llm.wake_up()
    assert greedy(llm).text == WORKING
    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(EngineStateError, match="incomplete"):
        greedy(llm)


def test_get_tokenizer_is_that_of_transformers_and_agrees_with_the_engine(make_llm):
    pytest.importorskip("transformers")
    llm = make_llm(chat_template=TEMPLATE)
    tokenizer, (output,) = llm.get_tokenizer(), llm.chat(CHAT[:1], SamplingParams(max_tokens=1))
    assert tokenizer.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True) == output.prompt
    assert tokenizer(output.prompt, add_special_tokens=False).input_ids == output.prompt_token_ids
    assert llm.get_tokenizer() is tokenizer and tokenizer.eos_token_id in llm.engine.info.eos


def test_a_chat_template_of_ones_own_and_continuing_the_final_message(make_llm, tmp_path):
    (path := tmp_path / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    params, options = SamplingParams(max_tokens=1), {"continue_final_message": True, "add_generation_prompt": False}
    llm = make_llm(chat_template=path)
    assert llm.chat(CHAT, params, **options)[0].prompt == "<user>hi</><assistant>It is "
    assert llm.chat(CHAT, params, chat_template="{{ messages[0].content }}!")[0].prompt == "hi!"
    with pytest.raises(InvalidRequestError, match="add_generation_prompt"):
        llm.chat(CHAT, params, continue_final_message=True)
    with pytest.raises(InvalidRequestError, match="shows the last message"):
        llm.chat(CHAT, params, chat_template="{{ 1 }}", **options)
    with pytest.raises(CheckpointError, match=r"absent\.jinja is missing"):
        make_llm(chat_template=str(tmp_path / "absent.jinja"))


def test_min_tokens_holds_back_eos_stop_tokens_and_stop_strings(make_llm, device):
    llm = make_llm(device=device)
    assert greedy(llm, min_tokens=10).text == WORKING  # EOS is the eleventh token
    longer = greedy(llm, min_tokens=11, max_tokens=14)
    assert longer.text.startswith(WORKING) and longer.token_ids[10] not in llm.engine.info.eos
    assert ord("-") not in greedy(llm, min_tokens=6, stop_token_ids=[ord("-")], max_tokens=6).token_ids
    assert [greedy(llm, min_tokens=count, stop="2").text for count in (0, 1)] == ["", "245-30="]
    with pytest.raises(InvalidRequestError, match="above max_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)
    with pytest.raises(InvalidRequestError, match="no token to draw"):
        greedy(llm, min_tokens=1, allowed_token_ids=[7], stop_token_ids=[7])


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_masked_requests_draw_only_what_is_allowed_whatever_runs_beside_them(make_llm, device, mode):
    allowed = [ord(char) for char in "17x"]
    params = SamplingParams(
        allowed_token_ids=allowed, min_tokens=4, temperature=5, top_p=0.9, seed=1, max_tokens=8, logprobs=5
    )
    llm = make_llm(device=device, logprobs_mode=mode, speculate=True)
    (alone,) = make_llm(device=device, logprobs_mode=mode, speculate=False).generate(SUM, params)
    other, beside = llm.generate([SUM, SUM], [SamplingParams(temperature=0), params])
    assert_same(beside, alone, device)
    sample = alone.outputs[0]
    assert other.outputs[0].text == WORKING and len(sample.token_ids) == 8 and set(sample.token_ids) <= set(allowed)
    assert all(set(scores) <= set(allowed) for scores in sample.logprobs) == (mode == "processed")


def test_the_stop_string_or_token_can_stay_in_the_text(make_llm):
    llm = make_llm()
    assert greedy(llm, stop="30", include_stop_str_in_output=True).text == "245-30"
    assert greedy(llm, stop="5-x", stop_token_ids=[ord("-")], include_stop_str_in_output=True).text == "245-"
    assert greedy(llm, include_stop_str_in_output=True).text == WORKING


def test_the_checkpoints_sampling_settings_hold_for_prompts_without_any(make_llm, tmp_path):
    path = shutil.copytree(DEMO, tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps({"temperature": 50, "top_k": 1, "top_p": 1.0}))
    llm = make_llm(path.parent)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=50, top_k=1)
    assert llm.engine.prepare_request("", SUM).group.params.top_k == 1
    assert llm.engine.prepare_request("", SUM, SamplingParams()).group.params.top_k == 0
    path.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json, top_p must be"):
        make_llm(path.parent)
