"""KV and weights in 8 bits: what they store, what they cost in accuracy, and that a request still has one result."""

import logging
import shutil
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import LLM, ConfigError, SamplingParams
from loopserve.bench.accuracy import losses
from loopserve.bench.comparisons import INT8
from loopserve.layers.experts import Experts
from loopserve.layers.linear import Int8Target
from tests.checkpoints import DEMO
from tests.driving import assert_same, finish, force_drafts
from tests.engine.test_one_result import ALONE
from tests.models.test_llama import SMOL

BOTH = {"kv_cache_dtype": "int8", "quantization": "int8"}
PROMPTS = ["how many loops?!", "how many more?", "12+34=", "7"]


def params(index, **changes):
    settings = {"seed": index, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}
    return SamplingParams(**settings | changes)


def on(device):
    """A GPU runs its CUDA kernels only in 16 bits."""
    return {"device": device, "dtype": "bfloat16" if device == "cuda" else "float32"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"quantization": name}, 'None or "int8"') for name in ("fp8", "awq", "bitsandbytes", 8)),
        *(({"kv_cache_dtype": name}, '"auto" or "int8"') for name in ("fp8", "fp8_e5m2", torch.int8)),
    ],
)
def test_other_formats_are_refused_with_a_pointer_to_ours(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM("demo", **options)


def test_every_family_stores_a_byte_for_each_number_and_stays_close(make_llm, model):
    plain, small = make_llm(model).engine, make_llm(model, **BOTH).engine
    shape, targets = plain.info.shape, small.worker.loader.stored
    assert small.stats().record_bytes * 4 * shape.head_dim == plain.stats().record_bytes * (shape.head_dim + 4)
    matrices = {name for name, target in targets.items() if isinstance(target, Int8Target)}
    spec = small.worker.spec
    routers = {id(block.branch.router) for block in spec.blocks if isinstance(block.branch, Experts)}  # in float32
    assert {id(targets[name].matrix) for name in matrices} | routers == {
        id(each.weight) for each in spec.loop_linears + spec.outer_linears
    }
    for name in matrices:
        target, original = targets[name], plain.worker.loader.stored[name].view.reshape(-1, targets[name].shape[-1])
        stored = target.matrix.widen(0, target.matrix.shape[0])[target.view.flatten()]
        assert ((stored - original).abs() <= 0.5001 / 127 * original.abs().amax(1, keepdim=True)).all()
    text = [list(b"96+149-30=245-30=215")]
    # Rounding could change a random router's choice. Mixed residuals have no identity path, so errors compound.
    all_experts = {"num_experts_per_tok": shape.experts.count} if shape.experts.count else None
    for row in losses({"model": model, "device": "cpu", "hf_overrides": all_experts}, text, INT8):
        assert 0 < abs(row["mean_kl_millinats"]) < (8 if spec.mixes_residuals else 4)


def test_one_result_through_sharing_preemption_and_every_suspend(make_llm, gpu_name, model):
    settings = [params(index, n=1 + index % 2) for index in range(len(PROMPTS))]
    reference = make_llm(model, **on(gpu_name), **ALONE, **BOTH)
    wanted, info = reference.generate(PROMPTS, settings), reference.engine.info
    chunk = 17 if info.shape.prefix_lm else 11
    pool = 70 * info.record_bytes * info.shape.records_per_token
    engine = make_llm(model, **on(gpu_name), kv_cache_memory_bytes=pool, max_num_batched_tokens=chunk, **BOTH).engine
    for prompt, setting in zip(PROMPTS, settings, strict=True):
        engine.add_request(prompt, prompt, setting)
    found, modes = {}, cycle(["offload", "persist", "offload", "recompute"])
    while engine.has_unfinished_requests():
        for _ in range(4 * info.shape.num_loops + 3):
            found |= {output.request_id: output for output in engine.step() if output.finished}
        engine.suspend(next(modes), weights="offload")
        engine.resume()
    for prompt, output in zip(PROMPTS, wanted, strict=True):
        assert_same(found[prompt], output, gpu_name)
    stats = engine.stats()
    assert min(stats.offloaded_bytes, stats.preemptions) > 0 == stats.eager_ticks
    assert (stats.prefix_hit_tokens > 0) == info.shape.shares_prefixes


@pytest.mark.parametrize("layout", ["alias", "copy"])
def test_scales_follow_their_records_through_exits_and_drafts(make_llm, device, layout):
    settings = [params(index, exit_trace=[4, 1, 2, 4, 1, 3] * 4) for index in range(len(PROMPTS))]
    wanted = make_llm(**on(device), **ALONE, **BOTH).generate(PROMPTS, settings)
    llm = make_llm(**on(device), kv_layout=layout, speculate=True, **BOTH)
    force_drafts(llm, block=3)
    for output, reference in zip(llm.generate(PROMPTS, settings), wanted, strict=True):
        assert_same(output, reference, device)
    assert llm.engine.stats().guesses_made > 0


@pytest.mark.parametrize("source", ["folder", "stream"])
def test_an_update_stores_what_a_fresh_engine_would(make_llm, device, tmp_path, source):
    folder = shutil.copytree(DEMO, tmp_path / "new")
    new = {
        name: tensor.float() * (1 + 0.2 * torch.randn(tensor.shape))
        for name, tensor in load_file(DEMO / "model.safetensors").items()
    }
    save_file(new, folder / "model.safetensors")
    llm, fresh = make_llm(**on(device), **BOTH), make_llm(folder, **on(device), **BOTH)
    before, captures = llm.generate(PROMPTS[0], params(0))[0], llm.engine.stats().graph_captures
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(folder if source == "folder" else iter(new.items()))
    llm.engine.resume()
    for ours, theirs in zip(*(each.engine.worker.spec.loop_linears for each in (llm, fresh)), strict=True):
        assert torch.equal(ours.weight.panels, theirs.weight.panels)
        assert torch.equal(ours.weight.scales, theirs.weight.scales)
    (after,) = llm.generate(PROMPTS[0], params(0))
    assert_same(after, fresh.generate(PROMPTS[0], params(0))[0], device)
    assert after.outputs[0].token_logprobs != before.outputs[0].token_logprobs
    assert llm.engine.stats().graph_captures == captures


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "k_proj.weight"), ("qwen2", "k_proj.bias"), ("qwen3", "k_norm.weight")],
)
def test_keys_with_huge_channels_get_one_warning(make_llm, model, name, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "loopserve.engine")
    folder, weights = shutil.copytree(model, tmp_path / "peaks"), load_file(model / "model.safetensors")
    tensor = weights[name := f"model.layers.1.self_attn.{name}"]
    tensor[3] = tensor[3] * 60 if tensor.ndim == 2 else 60
    save_file(weights, folder / "model.safetensors")
    engine = make_llm(model, kv_cache_dtype="int8").engine
    make_llm(folder, quantization="int8")
    assert not caplog.records
    for _ in range(2):
        engine.update_weights({name: tensor})
    make_llm(folder, **BOTH)
    assert ["channels of this model's keys" in record.message for record in caplog.records] == [True, True]


def test_requests_read_a_long_shared_prefix_together_and_get_their_own_results(make_llm, gpu_name):
    """Nested prefixes, `n` samples and mixed depths. Only the kernels share, so the simulated GPU checks the rest."""
    prefix = [*b"1+2=3;" * 45]
    prompts = [prefix * 2 + [48 + index] for index in range(3)] + [prefix + [49 + index] * 9 for index in range(2)]
    settings = [params(index, n=6, max_tokens=5, exit_trace=[4, 1 + index % 4, 2, 3, 4]) for index in range(5)]
    for formats in ({}, BOTH) if gpu_name == "cuda" else (BOTH,):
        options = {**on(gpu_name), **formats, "max_model_len": 600, "max_num_batched_tokens": 600}
        wanted = make_llm(**options | ALONE | {"enable_prefix_caching": gpu_name != "cuda"}).generate(prompts, settings)
        engine, most, found = make_llm(**options, async_scheduling=False).engine, 0, {}
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), prompt, settings[index])
        while engine.stats().decoded_tokens < 40:
            found |= {output.request_id: output for output in engine.step() if output.finished}
            state = engine.worker.runner.state
            most = max([most, *state.parts.size[: int(state.counts.parts)].tolist()])
        engine.suspend("offload")
        engine.resume()
        found |= finish(engine)
        for index, reference in enumerate(wanted):
            assert_same(found[str(index)], reference, gpu_name)
        assert (most > 6) == (gpu_name == "cuda")


@pytest.mark.hub
def test_smollm2_stays_close_to_float32():
    with LLM(SMOL, device="cpu", max_model_len=64) as llm:
        outputs = llm.generate(["The history of", "def main():", "To solve", "Dear"], params(0, max_tokens=48))
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    kv, weights = losses({"model": SMOL, "device": "cpu"}, texts, INT8)
    assert 0 < kv["mean_kl_millinats"] <= 2
    assert 0 < weights["mean_kl_millinats"] <= 4
