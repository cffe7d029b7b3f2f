"""Weight updates that are refused or cut short: the engine never serves a mixture, and the process lives."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, EngineStateError, SamplingParams
from loopserve.engine import updates
from loopserve.layers.weights import Target
from loopserve.training import TrainableModel
from tests.checkpoints import DEMO, edit_config, write_numbering_tokenizer, write_tiny_llama

NORM, HEAD = "model.norm.weight", "lm_head.weight"
WEIGHTS = load_file(DEMO / "model.safetensors")


def assert_untouched(llm):
    assert llm.engine.stats().weight_version == 0
    llm.engine.resume()
    assert llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text == "46"


def in_form(form, tensors, folder):
    if form == "folder":
        save_file(tensors, folder / "model.safetensors")
    return {"mapping": tensors, "stream": iter(tensors.items()), "folder": folder}[form]


@pytest.mark.parametrize("form", ["mapping", "folder", "stream"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_weights_that_are_not_finite_are_refused(make_llm, device, tmp_path, form, value):
    llm, bad = make_llm(device=device), WEIGHTS[NORM].double()
    bad[77] = value
    before = {} if form == "stream" else {HEAD: WEIGHTS[HEAD].roll(1, 0)}
    with pytest.raises(CheckpointError, match=f"{NORM}.* holds NaN, infinity or a value too large"):
        llm.engine.update_weights(in_form(form, before | {NORM: bad}, tmp_path))
    assert_untouched(llm)


@pytest.mark.parametrize("form", ["mapping", "folder", "stream"])
@pytest.mark.parametrize("tensors", [{}, {"model.rotary_emb.inv_freq": torch.ones(4)}, {"nothing": torch.ones(1)}])
def test_an_update_with_nothing_to_write_wakes_nothing(make_llm, tmp_path, form, tensors):
    llm = make_llm(device="simulated")
    llm.engine.suspend()
    with pytest.raises(CheckpointError, match=r"no weights|no part of the model"):
        llm.engine.update_weights(in_form(form, tensors, tmp_path))
    assert not llm.engine.worker.regions.weights.resident and "weights" in llm.engine.suspend_manager.asleep
    assert_untouched(llm)


@pytest.mark.parametrize("form", ["mapping", "folder", "stream"])
def test_names_of_a_model_without_its_head_are_checked_and_written(make_llm, tmp_path, form):
    llm, bare = make_llm(), {name.removeprefix("model."): tensor for name, tensor in WEIGHTS.items()}
    with pytest.raises(CheckpointError, match=f"{NORM}.* has shape"):
        llm.engine.update_weights(in_form(form, {"norm.weight": torch.ones(3)}, tmp_path))
    llm.sleep(level=2)
    llm.engine.update_weights(in_form(form, bare, tmp_path))
    llm.wake_up()
    assert llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text == "46"


@pytest.mark.parametrize("form", ["mapping", "folder"])
def test_names_from_a_wrapped_trainer_are_written(make_llm, tmp_path, form):
    def wrapped(name):
        inner = name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.")
        return "module._orig_mod." + inner

    llm = make_llm()
    with pytest.raises(CheckpointError, match=r"'module\.nothing' is no part"):
        llm.engine.update_weights(in_form(form, {"module.nothing": torch.ones(3)}, tmp_path))
    llm.sleep(level=2)
    llm.engine.update_weights(in_form(form, {wrapped(name): x for name, x in WEIGHTS.items()}, tmp_path))
    llm.wake_up()
    assert llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text == "46"


def test_saved_rope_tables_are_left_out_of_a_load_and_of_an_update(make_llm, tmp_path):
    tables = {f"model.layers.0.self_attn.rotary_emb.{name}_cached": torch.ones(4) for name in ("cos", "sin")}
    folder = in_form("folder", WEIGHTS | tables, shutil.copytree(DEMO, tmp_path / "model"))
    assert_untouched(llm := make_llm(folder))
    with pytest.raises(CheckpointError, match="no weights"):
        llm.engine.update_weights(tables)


def test_ctrl_c_within_the_first_tensor_leaves_no_old_version_and_no_old_prefix(make_llm, monkeypatch):
    llm, store = make_llm(), Target.store
    llm.generate("12+34=")

    def interrupted(target, tensor):
        store(target, tensor)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Target, "store", interrupted)
        llm.engine.update_weights({HEAD: WEIGHTS[HEAD].roll(1, 0)})
    stats = llm.engine.stats()
    assert (stats.weight_version, stats.records_cached) == (1, 0) and HEAD in llm.engine.updater.unwritten
    with pytest.raises(EngineStateError, match="incomplete"):
        llm.generate("12+34=")
    llm.engine.update_weights(DEMO)
    assert llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text == "46"


@pytest.mark.parametrize("how", ["truncated", "overwritten", "removed"])
def test_a_file_that_changes_during_an_update_is_refused(make_llm, monkeypatch, tmp_path, how):
    llm, store = make_llm(), Target.store
    path = shutil.copyfile(DEMO / "model.safetensors", tmp_path / "model.safetensors")
    os.utime(path, (0, 0))

    def change_and_store(target, tensor):
        if how == "removed":
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(b"" if how == "truncated" else (DEMO / "model.safetensors").read_bytes())
        store(target, tensor)

    monkeypatch.setattr(Target, "store", change_and_store)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        llm.engine.update_weights(tmp_path)
    assert not llm.engine.weights_complete


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "config.json"])
def test_a_named_pipe_is_refused_and_not_waited_for(make_llm, tmp_path, name):
    llm = make_llm()
    os.mkfifo(tmp_path / name)
    with pytest.raises(CheckpointError, match="not a regular file"):
        llm.engine.update_weights(tmp_path)
    assert_untouched(llm)


@pytest.mark.parametrize("form", ["folder", "module"])
@pytest.mark.parametrize(
    "changes", [{"rope_theta": 77.0}, {"rms_norm_eps": 0.1}, {"total_ut_steps": 3}, {"early_exit_threshold": 0.9}]
)
def test_weights_of_a_model_with_another_config_are_refused(make_llm, tmp_path, form, changes):
    llm, source = make_llm(), TrainableModel.from_pretrained(hf_overrides=changes)
    if form == "folder":
        source.save_pretrained(source := tmp_path)
    ((name, value),) = changes.items()
    with pytest.raises(CheckpointError, match=f"it has {name}={value} instead of"):
        llm.engine.update_weights(source)
    assert_untouched(llm)
    (overridden := make_llm(hf_overrides=changes).engine).update_weights(source)
    overridden.update_weights(DEMO)  # the engine's overrides hold for an update too
    assert overridden.stats().weight_version == 2


def test_a_config_counts_by_its_meaning_and_not_its_spelling(make_llm, tmp_path):
    llm, folder = make_llm(), shutil.copytree(DEMO, tmp_path / "model")
    rope = {"rope_type": "default", "rope_theta": 1000}
    edit_config(folder, rope_theta=None, rope_parameters=rope, head_dim=None, max_position_embeddings=9, use_cache=0)
    llm.engine.update_weights(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 8]}')
    with pytest.raises(CheckpointError, match="eos_token_id 8"):
        llm.engine.update_weights(folder)
    (folder / "generation_config.json").unlink()
    write_numbering_tokenizer(folder, 264)
    with pytest.raises(CheckpointError, match=r"tokenizer in .* differs from the engine's"):
        llm.engine.update_weights(folder)
    edit_config(folder, eos_token_id=[256, 7])
    with pytest.raises(CheckpointError, match="eos_token_id 7"):
        llm.engine.update_weights(folder)
    assert llm.engine.stats().weight_version == 1


@pytest.mark.parametrize("form", ["mapping", "folder", "stream"])
def test_one_value_of_a_tied_head_that_differs_is_found(make_llm, device, monkeypatch, tmp_path, form):
    monkeypatch.setattr(updates, "_COMPARED_AT_ONCE", 1000)
    engine = make_llm(write_tiny_llama(tmp_path / "model", tie_word_embeddings=True), device).engine
    embedding = torch.randn(264, 96)
    pair = {"model.embed_tokens.weight": embedding, HEAD: embedding.double()}
    engine.update_weights(in_form(form, pair, tmp_path))
    pair[HEAD][263, 95] += 1e-3
    with pytest.raises(CheckpointError, match="differs from the tensor that it is tied to"):
        engine.update_weights(in_form(form, pair, tmp_path))


def test_a_tied_pair_that_a_stream_sends_through_one_buffer_is_compared(make_llm, device, tmp_path):
    engine, buffer = make_llm(write_tiny_llama(tmp_path, tie_word_embeddings=True), device).engine, torch.ones(264, 96)
    with pytest.raises(CheckpointError, match="differs from the tensor that it is tied to"):
        engine.update_weights((name, buffer.add_(1)) for name in ("model.embed_tokens.weight", HEAD))


@pytest.mark.parametrize("form", ["folder", "module"])
def test_a_tied_model_also_replaces_a_head_that_the_engine_stores_apart(make_llm, tmp_path, form):
    engine = make_llm(write_tiny_llama(tmp_path / "untied")).engine
    tied = write_tiny_llama(tmp_path / "tied", seed=1, tie_word_embeddings=True)
    engine.update_weights(tied if form == "folder" else TrainableModel.from_pretrained(tied))
    assert torch.equal(engine.worker.spec.head.weight, make_llm(tied).engine.worker.spec.embedding)


@pytest.mark.parametrize("form", ["mapping", "folder", "stream"])
def test_a_head_without_its_tied_embedding_must_equal_it_unless_the_model_is_whole(make_llm, device, tmp_path, form):
    engine = make_llm(folder := write_tiny_llama(tmp_path / "model", tie_word_embeddings=True), device).engine
    head, others = torch.randn(264, 96), load_file(folder / "model.safetensors")
    del others["model.embed_tokens.weight"]
    for part in ({"model.embed_tokens.weight": head}, {HEAD: head}):  # a state dict, sent in parts
        engine.update_weights(in_form(form, part, tmp_path))
    engine.suspend("recompute", weights="offload")
    with pytest.raises(CheckpointError, match=r"To change both, send 'model\.embed_tokens\.weight'"):
        engine.update_weights(in_form(form, {HEAD: 2 * head}, tmp_path))
    assert engine.weights_complete and engine.stats().weight_version == 2
    engine.update_weights(in_form(form, {HEAD: 2 * head} | others, tmp_path))
    assert torch.equal(engine.worker.spec.embedding.cpu(), 2 * head.to(engine.dtype))
