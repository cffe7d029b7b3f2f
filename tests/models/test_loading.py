import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, SamplingParams
from loopserve.bench.shapes import SHAPES
from loopserve.config import EngineConfig
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.linear import Linear
from loopserve.layers.loader import WeightLoader
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.planning.shapes import ModelShape
from loopserve.worker.platform import Platform
from loopserve.worker.sizing import plan_capacity
from tests.checkpoints import DEMO

GREEDY = SamplingParams(temperature=0, max_tokens=12)
NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "model")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported. Supported: .*llama, .*ouro"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True, "sliding_window": "8", "max_window_layers": 1, "layer_types": None}, "window"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "264"}, "vocab_size"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"total_ut_steps": 0}, "total_ut_steps"),
        ({"intermediate_size": 64}, r"has shape .*384.* but the model needs .*64"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* is no part"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(make_llm, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        make_llm(hf_overrides=overrides)


def test_damaged_weights_are_refused(make_llm, folder):
    path, tensors = folder / "model.safetensors", load_file(DEMO / "model.safetensors")
    save_file(tensors | {NORM: tensors[NORM].to(torch.int8)}, path)
    with pytest.raises(CheckpointError, match="quantised"):
        make_llm(folder)
    path.write_bytes((DEMO / "model.safetensors").read_bytes()[:-10])
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        make_llm(folder)


def test_shards_load_like_one_file(make_llm, folder):
    tensors = load_file(DEMO / "model.safetensors") | {"model.rotary_emb.inv_freq": torch.zeros(16)}
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name].float() for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert make_llm(folder).generate("1+2=", GREEDY)[0].outputs == make_llm().generate("1+2=", GREEDY)[0].outputs


def test_dummy_weights_are_seeded_and_need_only_the_config(make_llm, folder):
    (folder / "model.safetensors").unlink()
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
    first, second = (make_llm(folder, load_format="dummy").generate("1+2=", params)[0].outputs for _ in range(2))
    assert first == second
    assert len(set(first[0].exit_depths)) > 2


@pytest.mark.parametrize("name", ["granite-4.0-h-350m", "qwen2.5-1.5b", "qwen3-1.7b", "nanbeige-4.2-3b"])
def test_a_laptops_memory_leaves_room_for_kv(monkeypatch, name):
    monkeypatch.setattr("loopserve.worker.platform.available_host_memory", lambda: 6 * 2**30)
    capacity = plan_capacity(
        EngineConfig(), KVCache(model_from_config(SHAPES[name]).shape, torch.float32), Platform(), 0
    )
    assert capacity.positions > 1024 and capacity.slots > 16


def test_chat_also_stops_at_the_end_of_a_turn(make_llm, folder):
    """As in Ouro, the turn's last token is not the config's EOS."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["eos_token"]
    config["chat_template"] = (
        "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else '<|endoftext|>' }}{% endfor %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    llm = make_llm(folder, hf_overrides={"eos_token_id": 257})
    (answer,) = llm.chat([{"role": "user", "content": "1+2"}], GREEDY)[0].outputs
    assert (answer.token_ids, answer.finish_reason) == ([ord("3"), 256], "stop")
    assert llm.generate("1+2=", GREEDY)[0].outputs[0].finish_reason == "length"


def test_a_rank_gets_its_share_of_each_matrix_that_a_tensor_stacks():
    def targets(heads, kv_heads):
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": 2, "hidden_size": 1, "intermediate_size": 1}
        shape = ModelShape(vocab_size=1, num_layers=1, max_positions=1, num_loops=1, **sizes)
        Linear.stacked_qkv(weights := WeightMap(on_meta, torch.float32), "qkv", shape)
        return weights.targets

    second_rank = WeightLoader(targets(4, 2), {}, targets(2, 1), tp_rank=1)
    assert second_rank.slices["qkv"].of(torch.arange(16)).tolist() == [4, 5, 6, 7, 10, 11, 14, 15]
