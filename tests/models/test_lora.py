"""Adapters in PEFT's format. The oracle is transformers' model of the base, with the adapter run beside its layers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from loopserve import CheckpointError
from tests.checkpoints import write_tiny_llama
from tests.models.oracles import GREEDY, assert_greedy_as
from tests.text import samples

QUERY, DOWN, EMBEDDING = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj", "model.embed_tokens"


class Adapter:
    def __init__(self, folder, tied=False):
        from transformers import AutoModelForCausalLM

        self.base = write_tiny_llama(folder / "base", tie_word_embeddings=tied)
        self.oracle = AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)
        self.folder, self.tensors = folder / "adapter", {}
        torch.manual_seed(0)

    def add(self, name, scale=2.0, rank=4, dora=False):
        module = self.oracle.get_submodule(name)
        rows, columns = module.weight.shape
        if name == EMBEDDING:
            a, b = torch.randn(rank, rows) * 0.2, torch.randn(columns, rank) * 0.2
            self.tensors |= {f"{name}.lora_embedding_A": a, f"{name}.lora_embedding_B": b}
            module.register_forward_hook(lambda _, ids, out: out + a.T[ids[0]] @ b.T * scale)
            return
        a, b, gain = torch.randn(rank, columns) * 0.2, torch.randn(rows, rank) * 0.2, 1
        self.tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        if dora:
            magnitude = self.tensors[f"{name}.lora_magnitude_vector"] = torch.rand(rows) + 1
            gain = magnitude / (module.weight + b @ a * scale).norm(dim=1)
        module.register_forward_hook(lambda _, x, out: (out + x[0] @ a.T @ b.T * scale) * gain)

    def replace(self, name, rows=264):
        weight = self.tensors[f"{name}.weight"] = torch.randn(rows, 96) * 0.2
        self.oracle.get_submodule(name).weight = torch.nn.Parameter(weight)

    def save(self, **settings):
        self.folder.mkdir(exist_ok=True)
        stored = {f"base_model.model.{name}": tensor for name, tensor in self.tensors.items()}
        save_file(stored, self.folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "base_model_name_or_path": str(self.base), "r": 4, "lora_alpha": 8}
        (self.folder / "adapter_config.json").write_text(json.dumps(config | settings))
        return self.folder

    def assert_matches(self, llm, prompt="hello there"):
        assert_greedy_as(lambda ids: self.oracle(ids).logits, llm.generate([prompt], GREEDY))


@pytest.mark.parametrize(
    ("settings", "query", "down"),
    [
        ({}, {}, {}),
        ({"use_rslora": True}, {"scale": 4}, {"scale": 4}),
        ({"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.*": 2}}, {"rank": 2, "scale": 4}, {"scale": 0.5}),
        ({"use_dora": True}, {"dora": True}, {"dora": True}),
    ],
    ids=["plain", "rslora", "patterns", "dora"],
)
def test_an_adapter_is_merged(make_llm, tmp_path, settings, query, down):
    adapter = Adapter(tmp_path)
    adapter.add(QUERY, **query)
    adapter.add(DOWN, **down)
    adapter.assert_matches(make_llm(adapter.save(**settings)))


@pytest.mark.parametrize("module", [EMBEDDING, "lm_head"])
@pytest.mark.parametrize("change", [Adapter.add, Adapter.replace])
def test_one_of_a_tied_pair_changes_alone(make_llm, tmp_path, module, change):
    adapter = Adapter(tmp_path, tied=True)
    change(adapter, module)
    adapter.assert_matches(make_llm(adapter.save()))


@pytest.mark.parametrize("weights", ["model.safetensors", "weights.safetensors"])
def test_an_adapter_beside_a_whole_model_is_merged_into_it(make_llm, tmp_path, weights):
    adapter = Adapter(tmp_path)
    adapter.add(QUERY)
    llm = make_llm(adapter.base)
    adapter.folder = adapter.base
    (adapter.base / "model.safetensors").rename(adapter.base / weights)
    adapter.assert_matches(make_llm(adapter.save(base_model_name_or_path="./moved/away")))
    llm.engine.update_weights(adapter.folder)
    adapter.assert_matches(llm)


def test_a_leftover_adapter_config_is_ignored_unless_the_model_is_its_base(make_llm, tmp_path):
    adapter = Adapter(tmp_path)
    (adapter.base / "adapter_config.json").write_text("{}")
    adapter.assert_matches(make_llm(adapter.base))
    (adapter.base / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(adapter.base)}))
    with pytest.raises(CheckpointError, match=r"its base, but no adapter_model\.safetensors"):
        make_llm(adapter.base)


def test_trained_rows_reach_a_tied_head(make_llm, tmp_path):
    adapter = Adapter(tmp_path, tied=True)
    rows = adapter.tensors[f"{EMBEDDING}.token_adapter.trainable_tokens_delta"] = torch.randn(2, 96)
    adapter.oracle.lm_head.weight.data[[101, 7]] = rows
    adapter.assert_matches(make_llm(adapter.save(trainable_token_indices=[101, 7])))


def test_an_adapter_may_bring_more_tokens_and_its_own_tokenizer(make_llm, tmp_path):
    adapter = Adapter(tmp_path)
    adapter.replace(EMBEDDING, 280)
    adapter.replace("lm_head", 280)
    head = adapter.tensors["lm_head.weight"]  # PEFT then saves each such module three times
    adapter.tensors |= {"lm_head.modules_to_save.weight": head.clone(), "lm_head.original_module.weight": head * 0}
    tokenizer = samples.load(adapter.save())
    llm = make_llm(adapter.folder)
    llm.engine.update_weights(adapter.folder)
    adapter.assert_matches(llm, [279, 3])
    assert llm.generate("abc ab", GREEDY)[0].prompt_token_ids == tokenizer.encode("abc ab")
    adapter.tensors = {"lm_head.weight": head}
    with pytest.raises(CheckpointError, match="both the embedding and the head"):
        make_llm(adapter.save())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "pissa.*changes the base"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"r": 8}, "does not fit model.layers.0.self_attn.q_proj"),
        ({"use_dora": True}, "magnitude_vector"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "./moved/away"}, "base_model_name_or_path.*does not exist"),
    ],
)
def test_what_cannot_be_merged_is_refused(make_llm, tmp_path, settings, cause):
    adapter = Adapter(tmp_path)
    adapter.add(QUERY)
    with pytest.raises(CheckpointError, match=cause):
        make_llm(adapter.save(**settings))


def test_the_wrong_base_and_a_pickle_are_refused(make_llm, tmp_path):
    adapter = Adapter(tmp_path)
    adapter.tensors["model.layers.5.mlp.up_proj.lora_A.weight"] = torch.ones(4, 96)
    with pytest.raises(CheckpointError, match=r"its base has no model\.layers\.5"):
        make_llm(adapter.save())
    with pytest.raises(CheckpointError, match="an adapter too"):
        make_llm(adapter.save(base_model_name_or_path=str(adapter.folder)))
    (adapter.save() / "adapter_model.safetensors").rename(adapter.folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        make_llm(adapter.folder)
