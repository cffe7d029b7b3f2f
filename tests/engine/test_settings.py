"""A setting is honoured or refused, and never dropped."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, processors

from loopserve import AsyncLLM, CheckpointError, InvalidRequestError, SamplingParams
from tests.checkpoints import DEMO
from tests.driving import assert_same

PROMPT = "how many loops?!"
NOISY = SamplingParams(temperature=1000, max_tokens=8, ignore_eos=True)  # so two samples are never equal by chance


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "model")


def stating(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def tokens(outputs):
    return [tuple(sample.token_ids) for output in outputs for sample in output.outputs]


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"max_new_tokens": 3, "min_new_tokens": 2}, {"max_tokens": 3, "min_tokens": 2}),
        ({"stop_strings": "=", "presence_penalty": 1.5}, {"stop": ["="], "presence_penalty": 1.5}),
        ({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "top_p": None, "use_cache": True}, {}),
    ],
)
def test_the_checkpoints_settings_are_the_defaults(make_llm, folder, stated, defaults):
    llm = make_llm(stating(folder, **stated), max_model_len=40, seed=1)
    assert llm.get_default_sampling_params() == SamplingParams(**defaults)
    plain = make_llm(folder, generation_config="vllm", max_model_len=40, seed=1)
    assert plain.get_default_sampling_params() == SamplingParams()
    assert_same(llm.generate("96+149-30=")[0], plain.generate("96+149-30=", SamplingParams(**defaults))[0])


@pytest.mark.parametrize(
    "stated", [{"num_beams": 4}, {"no_repeat_ngram_size": 2}, {"forced_eos_token_id": 0}, {"num_return_sequences": 2}]
)
def test_a_checkpoints_setting_that_cannot_be_honoured_is_refused(make_llm, folder, stated):
    with pytest.raises(CheckpointError, match=f'{next(iter(stated))}.*generation_config="vllm"'):
        make_llm(stating(folder, **stated))
    assert make_llm(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_scores_do_not_depend_on_the_checkpoints_sampling_settings(make_llm, folder):
    llms = [make_llm(model, logprobs_mode="processed") for model in (stating(folder, top_k=1), DEMO)]
    assert_same(*(llm.score("12+34=", "47")[0] for llm in llms))


def test_the_engines_seed_repeats_a_run_whose_samples_all_differ(make_llm):
    def run(llm):
        return tokens(llm.generate([PROMPT] * 2, replace(NOISY, n=2)) + llm.generate(PROMPT, NOISY))

    first = run(make_llm(seed=0))
    assert run(make_llm(seed=0)) == first
    others = run(make_llm(seed=1)) + run(make_llm()) + run(make_llm())
    assert len({*first, *others}) == 20


def test_only_requests_that_need_a_seed_take_one(make_llm):
    llm = make_llm(seed=5)
    llm.engine.check_request(PROMPT, NOISY)
    llm.score(PROMPT, "1")
    seeded, _ = llm.generate([PROMPT] * 2, [replace(NOISY, seed=9), replace(NOISY, temperature=0)])
    assert tokens(llm.generate(PROMPT, NOISY)) == tokens(make_llm(seed=5).generate(PROMPT, NOISY))
    assert tokens([seeded]) == tokens(make_llm().generate(PROMPT, replace(NOISY, seed=9)))


def test_concurrent_async_requests_take_seeds_in_the_order_of_their_calls(make_llm):
    prompts = [PROMPT * 20, *[PROMPT] * 5]

    async def last(llm, prompt):
        return [output async for output in llm.generate(prompt, NOISY)][-1]

    async def run():
        async with AsyncLLM.from_engine(make_llm(seed=5).engine) as llm:
            return await asyncio.gather(*(last(llm, prompt) for prompt in prompts))

    assert tokens(asyncio.run(run())) == tokens(make_llm(seed=5).generate(prompts, NOISY))


def test_a_seed_of_minus_one_is_no_seed(make_llm):
    assert len(set(tokens(make_llm().generate([PROMPT] * 3, replace(NOISY, seed=-1))))) == 3


@pytest.mark.parametrize(("given", "rows"), [(2048, 2048), (None, 4096)])
def test_a_size_that_equals_the_default_still_counts(make_llm, checkpoints, given, rows):
    options = {"hf_overrides": {"max_position_embeddings": 4096}, "max_num_seqs": 1, "max_num_batched_tokens": given}
    engine = make_llm(checkpoints("hrm_text"), **options).engine
    assert engine.info.capacity.prefill_rows == engine.config.max_num_batched_tokens == rows


def test_max_logprobs_limits_every_kind(make_llm):
    llm = make_llm(max_logprobs=2)
    for name in ("logprobs", "prompt_logprobs", "loop_logprobs"):
        llm.engine.check_request(PROMPT, SamplingParams(**{name: 2}))
        make_llm(max_logprobs=-1).engine.check_request(PROMPT, SamplingParams(**{name: 20}))
        with pytest.raises(InvalidRequestError, match=f"{name} must be at most the engine's max_logprobs"):
            llm.engine.check_request(PROMPT, SamplingParams(**{name: 3}))


def test_half_an_exit_rule_is_refused(make_llm, checkpoints):
    gated, gateless = make_llm().engine, make_llm(checkpoints("nanbeige")).engine
    with pytest.raises(InvalidRequestError, match="'entropy' needs an exit_threshold"):
        gated.check_request(PROMPT, SamplingParams(exit_rule="entropy"))
    with pytest.raises(InvalidRequestError, match=r"exit_threshold needs an exit_rule.*state_change"):
        gateless.check_request(PROMPT, SamplingParams(exit_threshold=0.5))
    gated.check_request(PROMPT, SamplingParams(exit_rule="entropy", loop_logprobs=0))
    gateless.check_request(PROMPT, SamplingParams(exit_threshold=1))


def test_an_empty_text_is_a_prompt_if_the_tokenizer_adds_a_bos(make_llm, folder):
    with pytest.raises(InvalidRequestError, match="the prompt is empty"):
        make_llm().generate("")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.id_to_token(256)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    params = replace(NOISY, seed=0)
    assert_same(*make_llm(folder).generate(["", [256]], params))


def test_a_chats_continuation_keeps_its_end_of_turn(make_llm, folder):
    end = 263
    spelt = Tokenizer.from_file(str(folder / "tokenizer.json")).id_to_token(end)
    llm = make_llm(folder, chat_template="{% for message in messages %}{{ message.content }}" + spelt + "{% endfor %}")
    (cut,) = llm.chat([{"role": "user", "content": "1+2"}], SamplingParams(max_tokens=2, allowed_token_ids=[49]))
    (plain,) = llm.generate("1+2", SamplingParams(max_tokens=2, allowed_token_ids=[49]))
    only_ends = SamplingParams(max_tokens=3, allowed_token_ids=[end])

    (carried,) = llm.generate(json.loads(json.dumps(cut.continuation())), only_ends)
    assert (carried.outputs[0].token_ids, carried.outputs[0].finish_reason) == ([end], "stop")
    assert tokens(llm.generate(carried.continuation([50]), only_ends)) == [(end,)]
    assert tokens(llm.generate(plain.continuation(), only_ends)) == [(end,) * 3]


def test_vllms_calls_report_success(make_llm):
    async def run(engine):
        async with AsyncLLM.from_engine(engine) as llm:
            await llm.sleep()
            return await llm.wake_up(["weights"]), await llm.wake_up(), await llm.reset_prefix_cache()

    llm = make_llm()
    llm.sleep()
    assert (llm.wake_up(["weights"]), llm.wake_up(), llm.reset_prefix_cache()) == (False, True, True)
    assert asyncio.run(run(llm.engine)) == (False, True, True)
