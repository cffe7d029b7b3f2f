"""Inkling's experts as they are published: NVFP4 in the first layers, and MXFP8 in the last."""

import json
from dataclasses import replace

import pytest
import torch

from loopserve.bench.shapes import SHAPES
from loopserve.checkpoint.quantization import read_quantization
from loopserve.layers.experts import Experts, dense_and_expert_sizes
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.ops.packed import MXFP8, NVFP4, PackedMatrix
from tests.checkpoints import edit_config, edit_tensors
from tests.driving import assert_same
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as
from tests.models.test_inkling import random_inkling
from tests.packed import modelopt_nvfp4, mxfp8

IN_NVFP4 = 3  # layers


def pack_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        count, outputs, inputs = tensors[name].shape
        is_nvfp4 = int(name.split(".")[3]) < IN_NVFP4
        codes, scales, *_ = (modelopt_nvfp4 if is_nvfp4 else mxfp8)(count * outputs, inputs).values()
        tensors |= {name: codes.view(count, outputs, -1), name + "_scale": scales.view(count, outputs, -1)}
        if is_nvfp4:
            tensors[name + "_amax"] = 2 * (1 + torch.rand(count)) / inputs**0.5
            tensors[name + "_outer_scale_denominator"] = torch.tensor([6.0 * 448])
    return tensors


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, and transformers' model from it."""
    model, folder = random_inkling(with_vision=True), tmp_path_factory.mktemp("published")
    model.save_pretrained(folder)
    edit_tensors(folder, pack_experts)
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    layers = {
        f"model.llm.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4" if layer < IN_NVFP4 else "MXFP8"}
        for layer in range(model.config.text_config.num_hidden_layers)
    }
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    return folder, type(model).from_pretrained(folder, dtype=torch.float32)


def test_the_experts_stay_packed_and_match_transformers(make_llm, gpu_name, published):
    folder, oracle = published
    llm = make_llm(folder, gpu_name)
    experts = [block.branch for block in llm.engine.worker.spec.blocks if isinstance(block.branch, Experts)]
    formats = [NVFP4] * IN_NVFP4 + [MXFP8] * (len(experts) - IN_NVFP4)
    assert [(each.gate_up.weight.format, each.down.weight.format) for each in experts] == [(f, f) for f in formats]
    assert formats[-1] == MXFP8
    assert_greedy_as(lambda ids: oracle(ids).logits, llm.generate(PROMPTS, replace(GREEDY, max_tokens=4)), 2)


def test_the_benchmarks_shape_packs_the_experts_and_nothing_else():
    config = SHAPES["inkling-2-mini"]
    weights = WeightMap(on_meta, torch.bfloat16, packing_of=read_quantization(config).dummy_packing)
    spec = model_from_config(config).build(weights)
    linears = [*spec.loop_linears, *spec.outer_linears, spec.head]
    _, experts = dense_and_expert_sizes(linears)
    assert experts.elements == 24 * 128 * 3 * 2304 * 1152
    assert sum(linear.elements for linear in linears if isinstance(linear.weight, PackedMatrix)) == experts.elements


def test_discarded_weights_come_back_from_the_folder_with_its_vision_tower(make_llm, published):
    llm, params = make_llm(published[0]), replace(GREEDY, max_tokens=2)
    (wanted,) = llm.generate(PROMPTS[:1], params)
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(published[0])
    llm.engine.resume()
    assert_same(llm.generate(PROMPTS[:1], params)[0], wanted)
