"""Dory against transformers, in each layout that its checkpoints come in."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, InvalidRequestError, SamplingParams
from loopserve.bench.shapes import SHAPES
from loopserve.layers.kv_cache import KVCache
from loopserve.models import model_from_config
from tests.driving import assert_same, force_drafts
from tests.families import DORY, weight_targets
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as
from tests.tool_samples import TEMPLATES, TOOLS, write_tool_model

transformers = pytest.importorskip("transformers")


def random_dory(**changes):
    """Every learned scale differs from channel to channel, and some are negative."""
    pytest.importorskip("transformers.models.dory")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("dory", **DORY | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight *= (0.5 + torch.rand_like(weight)) * (torch.rand_like(weight) - 0.2).sign()
        model.lm_head.logit_scale *= 100
    return model


def as_published(model):
    def published(name):
        def block(match):
            is_mlp = match[2] in ("mlp", "lambda_2")
            part = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(match[2], "mixer")
            return f"layers.{2 * int(match[1]) + is_mlp}.{part}"

        name = re.sub(r"layers\.(\d+)\.(\w+)", block, name.replace("self_attn.gate_proj", "self_attn.g_proj"))
        return name.replace("model.", "backbone.").replace("embed_tokens", "embeddings")

    return {published(name): weight.detach().clone() for name, weight in model.named_parameters()}


def write_published(model, folder):
    folder.mkdir(exist_ok=True)
    save_file(as_published(model), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config.to_dict()))
    return folder


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_each_number_of_loops_matches_transformers(make_llm, tmp_path, loops):
    llm, oracle = make_llm(write_published(random_dory(), tmp_path)), random_dory(n_recurrent_loops=loops)
    assert_greedy_as(lambda ids: oracle(ids).logits, llm.generate(PROMPTS, replace(GREEDY, max_loops=loops)), loops)
    with pytest.raises(InvalidRequestError, match="4 at most"):
        llm.generate(PROMPTS[:1], SamplingParams(max_loops=5))


@pytest.mark.parametrize("layout", ["saved", "saved again", "tied, with one block a layer"])
def test_what_transformers_saves(make_llm, tmp_path, layout):
    oracle = random_dory(tie_word_embeddings=layout.startswith("tied"))
    if layout == "saved again":
        oracle = transformers.AutoModelForCausalLM.from_pretrained(write_published(oracle, tmp_path / "published"))
    oracle.save_pretrained(tmp_path)
    if layout.startswith("tied"):
        (tmp_path / "config.json").write_text(json.dumps(DORY | {"model_type": "dory", "tie_word_embeddings": True}))
    assert_greedy_as(lambda ids: oracle(ids).logits, make_llm(tmp_path).generate(PROMPTS[1:2], GREEDY), 2)


def test_an_update_takes_either_layout(make_llm, tmp_path):
    oracle = random_dory()
    llm = make_llm(write_published(oracle, tmp_path), "simulated")
    for weights in (oracle, as_published(oracle), tmp_path):
        llm.engine.suspend("recompute", weights="discard")
        llm.engine.update_weights(weights)
        llm.engine.resume()
        assert_greedy_as(lambda ids: oracle(ids).logits, llm.generate(PROMPTS[1:2], GREEDY), 2)


def test_the_published_shape():
    config = SHAPES["dory-4b"]
    shape = model_from_config(config).shape
    assert sum(target.view.numel() for target in weight_targets(config).values()) == pytest.approx(3.98e9, rel=0.002)
    assert (shape.num_layers, shape.outer_layers, shape.sliding.full_pages, shape.sliding.sliding_pages) == (
        20,
        16,
        1,
        3,
    )
    assert KVCache(shape, torch.bfloat16).record_bytes == 80 * 1024


def test_drafts_go_through_the_coda_and_change_nothing(make_llm, device, checkpoints):
    params = [
        replace(GREEDY, max_tokens=40, max_loops=4),
        SamplingParams(
            max_tokens=40, ignore_eos=True, seed=3, max_loops=3, exit_rule="state_change", exit_threshold=0.3
        ),
    ]
    plain = make_llm(checkpoints("dory"), device, speculate=False)
    llm = make_llm(checkpoints("dory"), device, speculate=True)
    force_drafts(llm, block=2)
    for output, wanted in zip(llm.generate(PROMPTS[:2], params), plain.generate(PROMPTS[:2], params), strict=True):
        assert_same(output, wanted, device)
    stats = llm.engine.stats()
    assert 0 < stats.guesses_accepted < stats.guesses_made
    assert stats.decode_ticks < plain.engine.stats().decode_ticks


@pytest.mark.gpu
def test_the_kernels_match_the_cpu(make_llm, checkpoints):
    outputs, wanted = (make_llm(checkpoints("dory"), each).generate(PROMPTS, GREEDY) for each in ("cuda", "cpu"))
    for pair in zip(outputs, wanted, strict=True):
        assert_same(*pair)


def test_its_template_gives_the_tool_format(make_llm, checkpoints, tmp_path):
    folder = write_tool_model(tmp_path)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(checkpoints("dory") / name, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen3_xml"])
    llm, hello = make_llm(folder), [{"role": "user", "content": "Hello"}]
    (sample,) = llm.chat(
        hello, SamplingParams(seed=1), tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False
    )[0].outputs
    assert [(call.name, call.arguments) for call in sample.tool_calls] == [("now", "{}")]
    assert "<tool_call>\n<function=now>\n</function>\n</tool_call>" in sample.text
    assert 11 in llm.engine.info.eos


def test_the_gates_scale_is_applied(make_llm, device, tmp_path):
    model, scale = random_dory(), 70.0
    overrides = {"attention_output_gate_logit_scale_init": scale}  # transformers always takes the root of the width
    llm = make_llm(write_published(model, tmp_path), device, hf_overrides=overrides)
    for layer in model.model.layers:
        layer.self_attn.s_gate.data *= (scale / DORY["hidden_size"] ** 0.5) ** 0.5
    assert_greedy_as(lambda ids: model(ids).logits, llm.generate(PROMPTS, GREEDY), 2)


def test_an_adapter_may_have_the_published_names(make_llm, tmp_path):
    peft, model = pytest.importorskip("peft"), random_dory()
    model.name_or_path = str(write_published(model, tmp_path / "base"))
    config = peft.LoraConfig(target_modules=["layers.1.self_attn.v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    tensors = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    names = "model.layers.1.self_attn", "backbone.layers.2.mixer"
    save_file({name.replace(*names): tensor.clone() for name, tensor in tensors.items()}, path)
    llm = make_llm(tmp_path / "adapter")
    assert_greedy_as(lambda ids: adapted(ids).logits, llm.generate(PROMPTS[:1], GREEDY), llm.engine.num_loops)


def test_pefts_adapter_on_the_scaled_head_is_refused(make_llm, tmp_path):
    peft, model = pytest.importorskip("peft"), random_dory()
    model.name_or_path = str(write_published(model, tmp_path / "base"))
    llm = make_llm(model.name_or_path)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="after logit_scale"):
        make_llm(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="LoRA on DoryLMHead"):
        llm.engine.update_weights(adapted)
