"""Each baseline computes the engine's model at full depth."""

import json
from functools import partial

import pytest
import torch
from torch.nn import functional

from loopserve import SamplingParams
from loopserve.bench import standin
from loopserve.bench.shapes import OURO_1_4B
from loopserve.bench.standin import DECODINGS, StandIn
from loopserve.bench.stock_ouro import stock_ouro
from loopserve.bench.stock_settings import Compiled, Eager
from loopserve.layers.weights import WeightMap
from loopserve.models import model_from_config
from loopserve.worker.platform import Platform, choose_platform
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu


def draw_prompts(vocab, batch, length, seed):
    return torch.randint(vocab, (batch, length), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_gives_the_engines_tokens(llm, platform, make):
    """Runs two batches, to catch state that is left over from the first."""
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, exit_threshold=1)
    with platform.active():
        baseline = make(platform, 2, 10, 6)
    for seed in range(2):
        prompts = draw_prompts(llm.engine.info.shape.vocab_size, 2, 10, seed)
        wanted = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
        with platform.active():
            assert baseline.generate(prompts) == wanted


def flash_attention(query, keys, values, first_query, first_key, max_q, max_k, dropout, causal, debug, *, seqused_k):
    """PyTorch has this operator only for GPUs."""
    assert {first_query.dtype, first_key.dtype, seqused_k.dtype} == {torch.int32}
    assert first_query.tolist() == list(range(len(query) + 1))
    assert (max_q, dropout) == (1, 0)
    assert seqused_k.max() <= max_k
    results = []
    for own, first, used in zip(query, first_key[:-1], seqused_k, strict=True):
        context = (each[first : first + used].transpose(0, 1) for each in (keys, values))
        results.append(functional.scaled_dot_product_attention(own[:, None], *context, enable_gqa=True)[:, 0])
    return torch.stack(results), *torch.empty(4, 0)


@pytest.mark.parametrize("decoding", DECODINGS)
@pytest.mark.parametrize("family", ["ouro", "llama"])
def test_the_stand_in(make_llm, tiny_llama, family, decoding):
    llm = make_llm(OURO_RANDOM if family == "ouro" else tiny_llama)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_attention, "CPU")
        make = partial(StandIn, llm.engine.worker.spec, decoding=decoding)
        assert_gives_the_engines_tokens(llm, SimulatedGpu(late=False), make)


def stock_twin(llm):
    return stock_ouro(llm.engine.worker.model, llm.engine.worker.loader.own)


def test_transformers_generate(make_llm):
    llm = make_llm(OURO_RANDOM)
    assert_gives_the_engines_tokens(llm, Platform(), partial(Eager, stock_twin(llm)))


def test_transformers_with_one_compiled_layer_for_all(make_llm, monkeypatch):
    llm, graphs = make_llm(OURO_RANDOM), []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    assert_gives_the_engines_tokens(llm, SimulatedGpu(late=False), partial(Compiled, stock_twin(llm)))
    assert len(graphs) == 1


def on_device(llm, device, dtype):
    """A copy of the engine's model and its weights, on this device."""
    model = model_from_config(json.loads((llm.engine.config.model / "config.json").read_text()))
    weights = WeightMap(lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device), dtype)
    spec = model.build(weights)
    for name, target in weights.targets.items():
        target.view.copy_(llm.engine.worker.loader.own[name].view)
    return model, spec, weights.targets


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", [*DECODINGS, Eager, Compiled])
def test_on_a_gpu_each_token_is_the_best_up_to_rounding(make_llm, tmp_path, baseline):
    """In bfloat16, with the real size of head and enough keys to split. The engine judges, on the CPU in float32."""
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    (tmp_path / "config.json").write_text(json.dumps(OURO_1_4B | sizes | heads))
    llm, platform = make_llm(tmp_path, load_format="dummy", max_num_batched_tokens=512), choose_platform("cuda")
    names = (f"model.layers.{layer}.input_layernorm_2.weight" for layer in range(2))
    llm.engine.update_weights({name: torch.full([256], 0.4) for name in names})  # so that attention matters
    prompts = draw_prompts(512, 3, 4, 0)
    with platform.active():
        model, spec, weights = on_device(llm, platform.device, torch.bfloat16)
        if baseline in DECODINGS:
            assert standin.decodings(spec, 1) == DECODINGS
            make = partial(StandIn, spec, decoding=baseline)
        else:
            make = partial(baseline, stock_ouro(model, weights))
        made = make(platform, 3, 4, 140)
        made.generate(draw_prompts(512, 3, 4, 1))  # leaves keys that must not be read
        texts = [prompt + output for prompt, output in zip(prompts, made.generate(prompts), strict=True)]
    for text, scored in zip(texts, llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1)), strict=True):
        assert len(text) == 144
        for token, scores in zip(text[4:], scored.prompt_logprobs[4:], strict=True):
            assert scores[token].logprob > max(score.logprob for score in scores.values()) - 0.2
