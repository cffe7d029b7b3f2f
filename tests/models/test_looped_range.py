"""A range of a plain model's layers as a loop, with transformers' layers repeated as the oracle."""

import json
from copy import deepcopy

import pytest
import torch

from loopserve import LLM, CheckpointError, ConfigError, EngineStateError, SamplingParams
from loopserve.training import TrainableModel
from tests.driving import assert_same, force_drafts
from tests.families import SIZES
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as, saved_by_transformers

FOUR_LAYERS = SIZES | {"num_hidden_layers": 4}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
RANGES = [(1, 3), (0, 2), (2, 4), (0, 4)]


def repeated(model, layers, loops, step):
    """A forward pass of `model` with copies of these layers."""
    start, end = layers
    order = [*range(start), *list(range(start, end)) * loops, *range(end, 4)]
    model, inputs = deepcopy(model), []
    model.model.layers = torch.nn.ModuleList(deepcopy(model.model.layers[layer]) for layer in order)
    model.config.num_hidden_layers = len(order)
    if kinds := getattr(model.config, "layer_types", None):
        model.config.layer_types = [kinds[layer] for layer in order]
    for first in range(start, start + loops * (end - start), end - start):
        model.model.layers[first].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        last = model.model.layers[first + end - start - 1]
        last.register_forward_hook(lambda _, __, output: torch.lerp(inputs.pop(), output, step))
    return lambda ids: model(ids, use_cache=False).logits


@pytest.mark.parametrize(
    ("kind", "config", "layers", "loops", "step"),
    [
        *(("llama", {}, layers, 3, step) for layers in RANGES for step in (1.0, 0.4)),
        ("llama", {"tie_word_embeddings": True}, (0, 4), 1, 0.5),
        ("llama", {}, (2, 3), 1, 1.0),
        ("mistral", {"sliding_window": 9}, (1, 3), 2, 1.0),
        ("qwen2", SLIDING, (1, 3), 2, 0.5),
        ("qwen2", SLIDING, (0, 2), 2, 1.0),
        ("qwen3", {}, (3, 4), 4, 0.25),
    ],
)
def test_it_equals_transformers_with_the_layers_repeated(make_llm, device, tmp_path, kind, config, layers, loops, step):
    oracle = repeated(saved_by_transformers(tmp_path, kind, **FOUR_LAYERS | config), layers, loops, step)
    llm = make_llm(tmp_path, device, loop_layers=layers, num_loops=loops, loop_step=step)
    assert_greedy_as(oracle, llm.generate([*PROMPTS[:2], PROMPTS[2][:110]], GREEDY), loops)


@pytest.fixture
def plain(tmp_path):
    saved_by_transformers(tmp_path / "plain", "llama", **FOUR_LAYERS)
    return tmp_path / "plain"


def test_the_weights_are_not_copied_and_one_loop_is_the_plain_model(make_llm, plain):
    once, looped = make_llm(plain), make_llm(plain, loop_layers="1:3", num_loops=5)
    assert looped.engine.worker.regions.weights.data.nbytes == once.engine.worker.regions.weights.data.nbytes
    params = SamplingParams(temperature=0, max_tokens=8, max_loops=1)
    assert_same(looped.generate([PROMPTS[1]], params)[0], once.generate([PROMPTS[1]], params)[0])


@pytest.mark.parametrize("layers", RANGES)
def test_early_exits_drafts_and_the_trainer_give_one_result(make_llm, plain, device, layers):
    loops = {"loop_layers": layers, "num_loops": 4, "loop_step": 0.3}
    llm, drafting = (make_llm(plain, device, speculate=speculate, **loops) for speculate in (False, True))
    common = {"max_tokens": 12, "ignore_eos": True, "seed": 3, "exit_rule": "state_change"}
    (seen,) = llm.generate([PROMPTS[1]], SamplingParams(loop_logprobs=0, **common))[0].outputs
    signals = sorted(token[1].exit_signal for token in seen.loop_outputs)
    params = SamplingParams(exit_threshold=sum(signals[5:7]) / 2, **common)

    (output,) = llm.generate([PROMPTS[1]], params)
    (sample,) = output.outputs
    assert len(set(sample.exit_depths[1:])) > 1
    force_drafts(drafting, block=3)
    assert_same(drafting.generate([PROMPTS[1]], params)[0], output, device)
    assert drafting.engine.stats().guesses_made > 0

    model = TrainableModel.from_pretrained(plain, device=llm.engine.device, engine_dtype="float32", **loops)
    logprobs, _ = model([output.continuation()])
    assert logprobs[0].tolist() == pytest.approx(sample.token_logprobs, rel=0, abs=0 if device == "cuda" else 1e-4)


@pytest.mark.parametrize("layers", RANGES)
def test_gradients_are_those_of_transformers_with_shared_layers(plain, layers):
    from transformers import AutoModelForCausalLM

    oracle, ids = AutoModelForCausalLM.from_pretrained(plain), torch.tensor([PROMPTS[1]])
    x, positions = oracle.model.embed_tokens(ids), torch.arange(ids.shape[1])[None]

    def run(x, start, end):
        for layer in oracle.model.layers[start:end]:
            x = layer(x, position_embeddings=oracle.model.rotary_emb(x, positions))
        return x

    x = run(x, 0, layers[0])
    for _ in range(3):
        x = torch.lerp(x, run(x, *layers), 0.5)
    logprobs = oracle.lm_head(oracle.model.norm(run(x, layers[1], 4)))[0, 3:-1].log_softmax(1)
    logprobs.gather(1, ids[0, 4:, None]).sum().backward()

    model = TrainableModel.from_pretrained(plain, loop_layers=layers, num_loops=3, loop_step=0.5)
    model([PROMPTS[1][:4]], [PROMPTS[1][4:]], [[3] * 7]).logprobs.sum().backward()
    for name, weight in oracle.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, weight.grad, rtol=1e-3, atol=1e-3, msg=name)


def test_a_saved_model_keeps_its_loops_and_is_no_llama_to_others(make_llm, plain, tmp_path):
    from transformers import AutoModelForCausalLM

    loops = {"loop_layers": (1, 3), "loop_step": 0.5}
    model = TrainableModel.from_pretrained(plain, **loops)
    model.save_pretrained(tmp_path / "saved")
    TrainableModel.from_pretrained(tmp_path / "saved").save_pretrained(tmp_path / "again")
    config = json.loads((tmp_path / "again" / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == ("looped_llama", ["LoopedLlamaForCausalLM"])
    with pytest.raises(ValueError, match="looped_llama"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")

    llm = make_llm(plain, **loops)
    (wanted,) = llm.generate([PROMPTS[1]], GREEDY)
    assert_same(make_llm(tmp_path / "again").generate([PROMPTS[1]], GREEDY)[0], wanted)
    for source in (model, tmp_path / "saved"):
        llm.engine.update_weights(source)
        assert_same(llm.generate([PROMPTS[1]], GREEDY)[0], wanted)
        with pytest.raises(CheckpointError, match="another model"):
            make_llm(plain).engine.update_weights(source)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"loop_layers": (2, 2)}, CheckpointError, "the end of loop_layers must be an integer from 3 to 4"),
        ({"loop_layers": (1, 5)}, CheckpointError, "the end of loop_layers"),
        ({"loop_layers": (4, 5)}, CheckpointError, "the start of loop_layers"),
        ({"loop_layers": "1-3"}, ConfigError, "12:18"),
        ({"loop_layers": (1, 2, 3)}, ConfigError, "12:18"),
        ({"loop_layers": (1, 2), "loop_step": 0}, ConfigError, "loop_step"),
        ({"num_loops": 2}, CheckpointError, "need loop_layers, such as 0:4"),
        ({"loop_layers": (1, 2), "hf_overrides": {"loop_layers": [0, 1]}}, ConfigError, "also in hf_overrides"),
        ({"loop_layers": (1, 2), "pipeline_parallel_size": 2}, ConfigError, "cannot run in a pipeline"),
        ({"model": "demo", "loop_layers": (0, 1)}, CheckpointError, "^this ouro model has no option loop_layers"),
        ({"model": "demo", "num_loops": 3}, CheckpointError, "no option num_loops.*max_loops"),
    ],
)
def test_a_bad_range_is_refused(plain, options, error, cause):
    with pytest.raises(error, match=cause):
        LLM(**{"model": plain, "device": "cpu"} | options)


def test_an_engine_that_changes_its_loops_keeps_its_weights_and_is_a_new_engine_otherwise(make_llm, device, tmp_path):
    saved_by_transformers(tmp_path, "qwen2", **FOUR_LAYERS | SLIDING)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 14, "kv_cache_memory_bytes": 2**20}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    llm, prompt = make_llm(tmp_path, device, **options), list(range(12))
    llm.generate(prompt, params)
    for values in ([1, 2], 3, 0.5), (None, None, None):
        loops, before = (
            dict(zip(("loop_layers", "num_loops", "loop_step"), values, strict=True)),
            llm.engine.worker.regions,
        )
        if device == "simulated":  # its graphs would take the old pool and buffers for memory that they need
            del llm.engine.worker.platform.regions[1:]
        llm.engine.change_loops(loops)
        new, regions = make_llm(tmp_path, device, **options | loops), llm.engine.worker.regions
        assert regions.weights is before.weights and [region.resident for region in before] == [True, False, False]
        assert (llm.engine.info.shape, llm.engine.info.capacity) == (new.engine.info.shape, new.engine.info.capacity)
        with pytest.raises(CheckpointError, match="the end of loop_layers"):
            llm.engine.change_loops(loops | {"loop_layers": [1, 9]})
        assert_same(llm.generate(prompt, params)[0], new.generate(prompt, params)[0], device)
        assert llm.engine.stats().eager_ticks == 0 or device == "cpu"
    llm.engine.add_request("open", prompt, params)
    with pytest.raises(EngineStateError, match="a request is open"):
        llm.engine.change_loops(loops)
