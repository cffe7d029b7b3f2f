"""`update_weights` with a module, a PEFT model and an adapter's folder. The oracle is PEFT's own forward pass."""

import asyncio
import shutil

import pytest
import torch

from loopserve import AsyncLLM, CheckpointError
from tests.checkpoints import edit_config, write_tiny_llama
from tests.conftest import SMALL
from tests.models.oracles import GREEDY, assert_greedy_as
from tests.replicas.conftest import make_replicated  # noqa: F401

peft = pytest.importorskip("peft")


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(folder, *targets):
    torch.manual_seed(0)
    return peft.get_peft_model(load(folder), peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def assert_serves(llm, model):
    assert_greedy_as(lambda ids: model(ids).logits, llm.generate(["hello there"], GREEDY))


def test_a_module_is_merged_as_it_is_written(make_llm, tiny_llama, device):
    llm, model = make_llm(tiny_llama, device), adapted(tiny_llama, "q_proj", "down_proj", "embed_tokens")
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(model)
    llm.engine.resume()
    assert_serves(llm, model)
    llm.engine.update_weights(model.get_base_model())
    assert_serves(llm, model)
    llm.engine.update_weights(plain := load(tiny_llama))
    assert_serves(llm, plain)


def test_adapters_never_add_up(make_llm, tiny_llama, tmp_path):
    first, second = adapted(tiny_llama, "q_proj", "up_proj"), adapted(tiny_llama, "up_proj", "v_proj")
    first.save_pretrained(tmp_path / "first")
    second.peft_config["default"].base_model_name_or_path = None  # as for a model that was built in memory
    second.save_pretrained(tmp_path / "second")
    llm = make_llm(tmp_path / "first")
    for name, model in (("second", second), ("second", second), ("first", first)):
        llm.engine.update_weights(tmp_path / name)
        assert_serves(llm, model)


def test_an_adapter_needs_the_base_that_the_engine_was_loaded_from(make_llm, tiny_llama, tmp_path):
    llm, base = make_llm(tiny_llama), shutil.copytree(tiny_llama, tmp_path / "copy")
    (model := adapted(base, "q_proj")).save_pretrained(tmp_path / "adapter")
    llm.engine.update_weights(tmp_path / "adapter")
    for change, cause in (
        (lambda: edit_config(base, rope_theta=7), "which differs"),
        (lambda: write_tiny_llama(base, seed=1), "which differs"),
        (lambda: shutil.rmtree(base), "not on this machine"),
    ):
        change()
        with pytest.raises(CheckpointError, match=cause):
            llm.engine.update_weights(tmp_path / "adapter")
    assert_serves(llm, model)


def test_an_adapter_that_untied_the_head_leaves_nothing_behind(make_llm, tmp_path):
    base = write_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    adapted(base, "lm_head").save_pretrained(tmp_path / "first")
    (second := adapted(base, "q_proj")).save_pretrained(tmp_path / "second")
    (llm := make_llm(tmp_path / "first")).engine.update_weights(tmp_path / "second")
    assert_serves(llm, second)


def test_a_bad_model_changes_nothing(make_llm, tiny_llama):
    llm, model = make_llm(tiny_llama), adapted(tiny_llama, "down_proj")
    for tensors in (model.named_parameters(), model.state_dict(), peft.get_peft_model_state_dict(model)):
        with pytest.raises(CheckpointError, match=r"Pass the model itself"):
            llm.engine.update_weights(tensors)
    model.get_base_model().model.layers[1].mlp.down_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.down_proj\.weight.*NaN"):
        llm.engine.update_weights(model)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(CheckpointError, match="PromptTuningConfig"):
        llm.engine.update_weights(peft.get_peft_model(load(tiny_llama), prompted))
    assert llm.engine.weights_complete and llm.engine.stats().weight_version == 0


def test_replicas_take_a_model_and_a_folder(make_replicated, tiny_llama, tmp_path):  # noqa: F811
    (llm, _), first, second = make_replicated(model=tiny_llama), *(adapted(tiny_llama, x) for x in ("q_proj", "v_proj"))
    llm.update_weights(first)
    assert_serves(llm, first)
    second.save_pretrained(tmp_path)
    llm.update_weights(tmp_path)
    other = write_tiny_llama(tmp_path / "other", rope_theta=7.0)
    for source in (other, load(other)):
        with pytest.raises(CheckpointError, match=r"another model.*rope_"):
            llm.update_weights(source)
    assert_serves(llm, second)


def test_async_llm_takes_a_model(tiny_llama):
    model = adapted(tiny_llama, "v_proj")

    async def last_output():
        async with AsyncLLM(tiny_llama, device="cpu", **SMALL) as llm:
            await llm.update_weights(model)
            return [output async for output in llm.generate("hello there", GREEDY)][-1]

    assert_greedy_as(lambda ids: model(ids).logits, [asyncio.run(last_output())])


def test_replicas_check_an_update_against_the_model_that_they_loaded(make_replicated, tmp_path):  # noqa: F811
    llm, _ = make_replicated(model=(base := write_tiny_llama(tmp_path / "base")))
    shutil.rmtree(base)
    llm.update_weights(model := adapted(write_tiny_llama(tmp_path / "other", seed=1), "q_proj"))
    assert_serves(llm, model)
