"""What is trained and saved loads back as the same function, or is refused when it is made."""

import json
import os
import resource
import shutil
import stat

import pytest
import torch
from safetensors.torch import load_file

from loopserve import CheckpointError, ConfigError
from loopserve.text import Tokenizer
from loopserve.training import TrainableModel
from tests.checkpoint import test_hub
from tests.checkpoint.fake_hub import REPO
from tests.checkpoints import DEMO, edit_config, edit_tensors, write_tiny_llama

peft = pytest.importorskip("peft")

hub = test_hub.hub
ROLLOUT = [[49, 50, 43, 51]], [[52, 54, 55]], [[1, 1, 1]]


def adapted(base, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return model


def assert_loads_as(name, model, **options):
    loaded = TrainableModel.from_pretrained(name, **options)
    torch.testing.assert_close(loaded(*ROLLOUT).logprobs, model(*ROLLOUT).logprobs, atol=1e-3, rtol=0)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [52, 49]},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_embedding(make_llm, tmp_path, settings):
    edit_config(folder := shutil.copytree(DEMO, tmp_path / "base"), tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if name != "lm_head.weight"})
    model = adapted(base := TrainableModel.from_pretrained(folder), **settings)
    model.save_pretrained(tmp_path / "adapter")
    base.save_pretrained(tmp_path / "merged")
    for name in ("adapter", "merged"):
        assert_loads_as(tmp_path / name, model)
    (engine := make_llm(folder).engine).update_weights(tmp_path / "adapter")
    torch.testing.assert_close(engine.worker.spec.embedding, make_llm(tmp_path / "merged").engine.worker.spec.embedding)


@pytest.mark.parametrize("case", ["tied", "untied by its weights", "untied by an override"])
def test_an_adapter_on_the_embedding_of_a_checkpoint_that_also_stores_its_tied_head(tmp_path, case):
    edit_config(folder := write_tiny_llama(tmp_path / "base"), tie_word_embeddings=True)
    if case != "untied by its weights":
        edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    overrides = {"tie_word_embeddings": case != "untied by an override"}
    model = adapted(TrainableModel.from_pretrained(folder, hf_overrides=overrides), target_modules=["embed_tokens"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_loads_as(tmp_path / "adapter", model)


@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
def test_a_tied_head_is_trained_with_its_embedding_or_refused(tmp_path, setting):
    folder = write_tiny_llama(tmp_path, tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match="Name embed_tokens to train both"):
        adapted(TrainableModel.from_pretrained(folder), **{setting: ["v_proj", "lm_head"]})
    model = adapted(TrainableModel.from_pretrained(folder), **{setting: ["embed_tokens", "lm_head"]})
    assert any("embed_tokens" in name for name, weight in model.named_parameters() if weight.requires_grad)


def test_an_adapter_is_refused_where_only_an_override_ties_the_head(tmp_path):
    folder, tie = write_tiny_llama(tmp_path), {"tie_word_embeddings": True}
    edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if name != "lm_head.weight"})
    with pytest.raises(CheckpointError, match="which give it tie_word_embeddings=True"):
        adapted(TrainableModel.from_pretrained(folder, hf_overrides=tie))


def test_the_files_that_a_config_names_are_read_or_refused(hub, tmp_path):
    model = TrainableModel.from_pretrained(folder := write_tiny_llama(tmp_path))
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(model.state_dict(), "part.safetensors")}
    (folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
    edit_config(folder, transformers_weights="tuned.safetensors.index.json")
    hub.publish(contents(folder))
    assert_loads_as(REPO, model)
    (folder / "tokenizer_config.json").write_text(json.dumps({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}))
    with pytest.raises(CheckpointError, match="fast_tokenizer_files"):
        Tokenizer.load(folder)
    edit_config(folder, configuration_files=["config.4.0.0.json"])
    with pytest.raises(CheckpointError, match="configuration_files"):
        TrainableModel.from_pretrained(folder)


def test_an_adapter_on_a_scaled_head(checkpoints, tmp_path):
    model = adapted(TrainableModel.from_pretrained(checkpoints("dory")), target_modules=["lm_head"])
    model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)


def test_an_adapter_that_would_load_on_another_model_is_refused_when_it_is_made(tmp_path):
    with pytest.raises(CheckpointError, match=r"hf_overrides, which give it rope_theta=7\.0 instead of 1000"):
        adapted(TrainableModel.from_pretrained(hf_overrides={"rope_theta": 7.0}))
    (changed := TrainableModel.from_pretrained()).model.norm.weight.data[3] += 0.1
    with pytest.raises(CheckpointError, match="weights have changed"):
        adapted(changed)
    with pytest.raises(CheckpointError, match="pissa"):
        adapted(TrainableModel.from_pretrained(), init_lora_weights="pissa")
    harmless = TrainableModel.from_pretrained(hf_overrides={"max_position_embeddings": 99})
    adapted(harmless.bfloat16()).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="cannot be the base of another"):
        adapted(TrainableModel.from_pretrained(tmp_path))


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_is_saved_with_the_base_weights_that_were_trained_beside_it(make_llm, tmp_path, tied):
    folder, adapter = write_tiny_llama(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "adapter"
    if tied:
        edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    model = adapted(base := TrainableModel.from_pretrained(folder))
    model.save_pretrained(adapter)
    assert all("lora_" in name for name in load_file(adapter / "adapter_model.safetensors"))

    layer = base.model.layers[0]
    unfrozen = torch.nn.ModuleList([base.model.embed_tokens, base.model.norm, layer.self_attn.q_proj.base_layer])
    unfrozen.requires_grad_(True)
    model(*ROLLOUT).logprobs.sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.05).step()
    unfrozen.requires_grad_(False)
    layer.mlp.down_proj.weight.data *= 2
    model.save_pretrained(adapter)
    assert sum("lora_" not in name for name in load_file(adapter / "adapter_model.safetensors")) == 4
    assert_loads_as(adapter, model)
    (engine := make_llm(folder).engine).update_weights(adapter)
    torch.testing.assert_close(engine.worker.spec.embedding, base.model.embed_tokens.weight)

    peft.PeftModel.from_pretrained(TrainableModel.from_pretrained(folder), adapter).save_pretrained(tmp_path / "again")
    assert_loads_as(tmp_path / "again", model)
    model.merge_adapter()
    model.save_pretrained(tmp_path / "while merged")
    assert_loads_as(tmp_path / "while merged", model)
    with pytest.raises(CheckpointError, match=r"lacks the base's changed weights model\.embed_tokens"):
        model.save_pretrained(tmp_path / "pickled", safe_serialization=False)


def test_a_step_that_is_too_small_for_bfloat16_is_saved_too(tmp_path):
    model = adapted(base := TrainableModel.from_pretrained())
    base.model.norm.weight.requires_grad_(True).data *= 1 + 1e-5
    model.save_pretrained(tmp_path)
    assert torch.equal(TrainableModel.from_pretrained(tmp_path).model.norm.weight, base.model.norm.weight)


def test_a_merged_model_and_its_adapter_never_add_up(tmp_path):
    folder = write_tiny_llama(tmp_path / "base")
    model = adapted(base := TrainableModel.from_pretrained(folder))
    model.save_pretrained(tmp_path / "adapter")
    for taken, cause in ((tmp_path / "adapter", "holds an adapter"), (folder, "is the adapter's base")):
        before = contents(taken)
        with pytest.raises(CheckpointError, match=cause):
            base.save_pretrained(taken)
        assert contents(taken) == before
    base.save_pretrained(tmp_path / "both")
    model.save_pretrained(tmp_path / "both")
    model.save_pretrained(shutil.copytree(folder, tmp_path / "copy"))
    assert_loads_as(tmp_path / "copy", model)
    for _ in ("with its base at hand", "without"):
        with pytest.raises(CheckpointError, match="not the adapter's base"):
            TrainableModel.from_pretrained(tmp_path / "both")
        shutil.rmtree(folder, ignore_errors=True)


def test_an_adapter_keeps_to_the_commit_that_it_was_trained_on(hub, make_llm, tmp_path):
    hub.publish(contents(write_tiny_llama(tmp_path / "first")))
    model, engine = adapted(base := TrainableModel.from_pretrained(REPO)), make_llm(REPO).engine
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base.save_pretrained(tmp_path / "merged")
    hub.publish(contents(write_tiny_llama(tmp_path / "second", seed=1)))
    hub.publish(contents(tmp_path / "adapter"), "adapter")
    hub.publish(contents(tmp_path / "adapter") | contents(tmp_path / "merged"), "both")
    assert_loads_as(tmp_path / "adapter", model)
    for revision in ("adapter", "both"):
        assert_loads_as(REPO, model, revision=revision)
    engine.update_weights(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="which differs"):
        make_llm(REPO).engine.update_weights(tmp_path / "adapter")


def test_a_repository_may_hold_an_adapter_and_its_base(hub, tmp_path):
    model = adapted(TrainableModel.from_pretrained(folder := write_tiny_llama(tmp_path / "model")))
    model.peft_config["default"].base_model_name_or_path = REPO
    model.save_pretrained(folder, save_embedding_layers=False)
    hub.publish(contents(folder))
    assert_loads_as(REPO, model)


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_save_has_the_files_that_its_config_names_and_no_others(hub, tmp_path, on_hub):
    auto_map = {"AutoModel": "modeling.Net", "AutoConfig": "other/repo--far.Config"}
    source = write_tiny_llama(tmp_path / "source", auto_map=auto_map, transformers_weights="tuned.safetensors")
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    (source / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["words.Slow", None]}}))
    kept = {"modeling.py": b"from .parts import A\nraise SystemExit\n", "parts.py": b"from . import modeling\n"}
    kept |= {"words.py": b"raise SystemExit\n", "additional_chat_templates/tool_use.jinja": b"tools"}
    (source / "additional_chat_templates").mkdir()
    for name, data in (kept | {"private.py": b""}).items():
        (source / name).write_bytes(data)
    hub.publish(contents(source))
    model = TrainableModel.from_pretrained(REPO if on_hub else source)
    model.model.norm.weight.data *= 2
    (write_tiny_llama(saved := tmp_path / "saved", seed=1) / "chat_template.jinja").write_text("of the earlier model")
    usual = os.umask(0o027)
    try:
        model.save_pretrained(saved)
    finally:
        os.umask(usual)
    assert contents(saved).items() >= kept.items() and not {"private.py", "chat_template.jinja"} & {*contents(saved)}
    assert {stat.S_IMODE((saved / name).stat().st_mode) for name in contents(saved)} == {0o640}
    assert_loads_as(saved, model)


def test_a_save_that_fails_says_so_and_leaves_the_folder_as_it_was(tmp_path):
    model, folder = TrainableModel.from_pretrained(), write_tiny_llama(tmp_path / "earlier")
    before, usual = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, usual[1]))
    try:
        for target in (folder, tmp_path / "new"):
            with pytest.raises(CheckpointError, match=f"{target} cannot be written.*too large"):
                model.save_pretrained(target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(CheckpointError, match=r"its config needs \S+ of shape"):
        model.save_pretrained(folder)
    assert contents(folder) == before and os.listdir(tmp_path) == ["earlier"]


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_hook_runs_or_is_refused(kind):
    model, calls = TrainableModel.from_pretrained(), []
    handle = getattr(model.model.layers[1].mlp, f"register_{kind}")(print)
    for call in (lambda: model(*ROLLOUT), lambda: model.unroll(torch.tensor([[1, 2]]))):
        with pytest.raises(ConfigError, match=r"model\.layers\.1\.mlp has a hook"):
            call()
    handle.remove()
    model.value_head = torch.nn.Dropout(0.5)
    for module in (model, model.value_head):
        module.register_forward_hook(lambda *_: calls.append("model"))
    model.model.norm.weight.register_hook(lambda _: calls.append("parameter"))
    model(*ROLLOUT).logprobs.sum().backward()
    assert calls == ["model", "parameter"]


def test_dropout_and_a_replaced_forward_are_refused():
    model = adapted(TrainableModel.from_pretrained(), lora_dropout=0.1)
    with pytest.raises(ConfigError, match="lora_dropout=0"):
        model(*ROLLOUT)
    assert model.eval()(*ROLLOUT).mask.all()
    model.lm_head.forward = print
    with pytest.raises(ConfigError, match="lm_head has a forward of its own"):
        model(*ROLLOUT)
    model = TrainableModel.from_pretrained()
    model.model.norm = torch.nn.LayerNorm(model.model.norm.weight.shape)
    with pytest.raises(ConfigError, match=r"model\.norm has a forward of its own"):
        model(*ROLLOUT)


@pytest.mark.parametrize(("text", "dtype"), [("float16", torch.float16), ("auto", torch.bfloat16)])
def test_a_dtype_may_be_text(text, dtype):
    model = TrainableModel.from_pretrained(dtype=text, engine_dtype="float32")
    assert (model.lm_head.weight.dtype, model.engine_dtype) == (dtype, torch.float32)
