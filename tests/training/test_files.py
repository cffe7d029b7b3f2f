import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, ConfigError, SamplingParams
from loopserve.training import TrainableModel
from tests.checkpoint import test_hub
from tests.checkpoint.fake_hub import REPO
from tests.checkpoints import DEMO, OURO_RANDOM
from tests.training.rollouts import TINY, assert_scores, columns

hub = test_hub.hub


def test_parameters_are_the_checkpoints_tensors():
    model = TrainableModel.from_pretrained("demo", dtype=torch.bfloat16)
    torch.testing.assert_close(dict(model.state_dict()), load_file(DEMO / "model.safetensors"), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_saved_model_keeps_its_tokenizer_and_chat_template(make_llm, tmp_path):
    source = shutil.copytree(DEMO, tmp_path / "source")
    model = TrainableModel.from_pretrained(source, hf_overrides={"early_exit_threshold": 1.0})
    shutil.rmtree(source)
    model.save_pretrained(tmp_path / "new" / "folder")
    llm = make_llm(tmp_path / "new" / "folder")
    (sample,) = llm.chat([{"role": "user", "content": "12 + 34"}], SamplingParams(temperature=0))[0].outputs
    assert (sample.text, sample.exit_depths) == ("46", [4, 4, 4])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_model_round_trips_and_runs_in_the_engine(make_llm, tmp_path, tied, dtype):
    torch.manual_seed(0)
    model = TrainableModel(TINY | {"tie_word_embeddings": tied, "head_dim": 8})
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.5)
    model.to(dtype).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == str(dtype).removeprefix("torch.")
    loaded = TrainableModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), atol=0, rtol=0)
    assert ("lm_head.weight" in loaded.state_dict()) != tied

    params = SamplingParams(n=2, seed=0, max_tokens=8, exit_threshold=0.9)
    *rollouts, wanted = columns(make_llm(tmp_path).generate([[1, 2, 3]], params))
    assert_scores(loaded(*rollouts), wanted)


def test_a_hub_id_loads_and_another_family_is_refused_before_its_weights_come(hub, checkpoints):
    for ref, folder in (("main", OURO_RANDOM), ("other", checkpoints("hrm_text"))):
        hub.publish({name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}, ref)
    with pytest.raises(CheckpointError, match="cannot be trained"):
        TrainableModel.from_pretrained(REPO, revision="other")
    assert hub.downloads == ["config.json"]
    fetched, local = (TrainableModel.from_pretrained(model).state_dict() for model in (REPO, OURO_RANDOM))
    torch.testing.assert_close(fetched, local, atol=0, rtol=0)


def test_a_models_name_leads_to_the_weights_that_it_loaded(hub):
    for ref, folder in (("main", OURO_RANDOM), ("old", DEMO)):
        hub.publish({name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}, ref)
    assert TrainableModel.from_pretrained(REPO).name_or_path == REPO
    old = TrainableModel.from_pretrained(REPO, revision="old")
    torch.testing.assert_close(TrainableModel.from_pretrained(old.name_or_path).state_dict(), old.state_dict())


def test_saving_over_the_source(tmp_path):
    model = TrainableModel.from_pretrained(shutil.copytree(OURO_RANDOM, tmp_path / "model"))
    torch.nn.init.normal_(model.get_parameter("model.norm.weight"))
    model.save_pretrained(tmp_path / "model")
    loaded = TrainableModel.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_bad_checkpoints_and_options_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="hidden_act"):
        TrainableModel(TINY | {"hidden_act": "gelu"})
    with pytest.raises(CheckpointError, match="from_pretrained takes"):
        TrainableModel("demo")
    with pytest.raises(CheckpointError, match="has shape"):
        TrainableModel.from_pretrained(hf_overrides={"intermediate_size": 100})
    with pytest.raises(ConfigError, match="dtype must be one of"):
        TrainableModel.from_pretrained(dtype=torch.int8)
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        TrainableModel(TINY).save_pretrained(tmp_path, tokenizer=OURO_RANDOM)

    tensors = load_file(OURO_RANDOM / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(OURO_RANDOM / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        TrainableModel.from_pretrained(tmp_path)
