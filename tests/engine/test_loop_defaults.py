"""Default loops, rules and thresholds: from the engine's options, and from a checkpoint."""

import json
import shutil

import pytest
import torch

from loopserve import CheckpointError, ConfigError, InvalidRequestError, ReplicatedLLM, SamplingParams
from loopserve.replicas import engine as replicated_engine
from loopserve.training import TrainableModel
from tests.checkpoints import DEMO
from tests.conftest import SMALL
from tests.replicas.doubles import InProcessActor, InProcessCluster

SUM = "96+149-30="
CHOSEN = {"exit_rule": "kl", "exit_threshold": 2.0, "max_loops": 3}


def depths(llm, **settings):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, **settings)
    return llm.generate(SUM, params)[0].outputs[0].exit_depths


def defaults(llm):
    return llm.engine.info.exit_rule, llm.engine.info.exit_threshold, llm.engine.num_loops, llm.engine.loop_limit


def stating(folder, **entries):
    shutil.copytree(DEMO, folder)
    (folder / "generation_config.json").write_text(json.dumps(entries))
    return folder


def test_a_request_gets_the_defaults_for_what_it_leaves_out(make_llm):
    plain, llm = make_llm(), make_llm(**CHOSEN)
    assert depths(llm) != depths(plain, max_loops=3)
    for given, whole in [
        ({}, CHOSEN),
        ({"exit_rule": "kl"}, CHOSEN),
        ({"exit_threshold": 0}, CHOSEN | {"exit_threshold": 0}),
        ({"max_loops": 4}, CHOSEN | {"max_loops": 4}),
        ({"exit_rule": "gate"}, {"max_loops": 3}),  # with the model's threshold for its gate, and not that for kl
        ({"exit_trace": [3, 1, 1]}, CHOSEN | {"exit_trace": [3, 1, 1]}),
    ]:
        assert depths(llm, **given) == depths(plain, **whole), given

    sample = llm.generate(SUM, SamplingParams(temperature=0, max_tokens=4))[0].outputs[0]
    assert llm.score(SUM, [sample.token_ids])[0].outputs[0].exit_depths == sample.exit_depths

    for given, cause in [
        ({"exit_rule": "entropy"}, "'entropy' needs an exit_threshold"),
        ({"exit_threshold": 1}, "turns a gate off, but under the default rule, kl"),
        ({"min_loops": 4}, r"above the default max_loops \(3\). Raise max_loops too"),
        ({"exit_trace": [4, 4]}, r"max_loops \(1 to 3\)"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            depths(llm, **given)


@pytest.mark.parametrize(
    ("is_looped", "options", "cause"),
    [
        (True, {"exit_rule": "kl"}, "'kl' needs an exit_threshold"),
        (True, {"exit_threshold": 2}, "exit_threshold must be"),
        (True, {"max_loops": 5}, "--loop-limit"),
        (False, {"max_loops": 2}, "max_loops .2. needs a looped model"),
        (False, {"exit_threshold": 0.5}, "exit_threshold needs a looped model"),
        (False, {"exit_threshold": 0.5, "loop_layers": (0, 1)}, "needs an exit_rule"),
        (False, {"exit_rule": "gate", "exit_threshold": 0.5, "loop_layers": (0, 1)}, "has no gate"),
    ],
)
def test_defaults_that_the_model_cannot_follow_are_refused_at_the_start(
    make_llm, tiny_llama, is_looped, options, cause
):
    with pytest.raises(ConfigError, match=cause):
        make_llm(DEMO if is_looped else tiny_llama, **options)


def test_options_win_over_the_checkpoint(make_llm, tmp_path):
    folder = stating(tmp_path / "model", **CHOSEN | {"max_loops": 6})
    for options, wanted in [
        ({}, ("kl", 2, 6, 6)),
        ({"exit_threshold": 0.1, "max_loops": 2}, ("kl", 0.1, 2, 6)),
        ({"exit_rule": "gate", "loop_limit": 5}, ("gate", 0.5, 5, 5)),
        ({"generation_config": "vllm"}, ("gate", 0.5, 4, 4)),
    ]:
        assert defaults(make_llm(folder, **options)) == wanted, options


@pytest.mark.parametrize("entries", [{"max_loops": "3"}, {"exit_rule": "early"}, {"exit_rule": "kl"}], ids=str)
def test_a_bad_entry_names_its_file(make_llm, tmp_path, entries):
    with pytest.raises(CheckpointError, match=rf'generation_config\.json, {min(entries)}.*generation_config="vllm"'):
        make_llm(stating(tmp_path / "model", **entries))


def test_replicas_take_both_kinds_of_default(make_llm, tmp_path, monkeypatch):
    monkeypatch.setattr(replicated_engine, "_open_cluster", lambda *_: InProcessCluster([InProcessActor()]))
    folder = stating(tmp_path / "model", exit_rule="kl", exit_threshold=2)
    with ReplicatedLLM(folder, replicas=1, max_loops=3, device="cpu", **SMALL) as llm:
        assert depths(llm) == depths(make_llm(), **CHOSEN)


def test_a_trainer_saves_defaults_and_runs_as_deep_as_the_engine(make_llm, tmp_path):
    model, first, second = TrainableModel.from_pretrained(), tmp_path / "first", tmp_path / "second"
    with pytest.raises(ConfigError, match="needs an exit_threshold"):
        model.save_pretrained(first, exit_rule="kl")
    assert not first.exists()
    model.save_pretrained(first)
    assert not (first / "generation_config.json").exists()

    model.save_pretrained(first, **CHOSEN)
    written = json.loads((first / "generation_config.json").read_text())
    assert written.items() >= (CHOSEN | {"eos_token_id": model.checkpoint_config["eos_token_id"]}).items()
    loaded, tokens = TrainableModel.from_pretrained(first), torch.tensor([[49, 43, 49]])
    assert loaded.unroll(tokens).depths.tolist() == [[3, 3, 3]] and defaults(make_llm(first)) == ("kl", 2, 3, 4)
    assert loaded([[49]], [[50]], [[4]]).mask.all()  # a request may still ask for the trained depth

    loaded.save_pretrained(second, tokenizer=DEMO, max_loops=5)
    llm = make_llm(second)
    assert defaults(llm) == ("kl", 2, 5, 5)
    assert TrainableModel.from_pretrained(second).unroll(tokens).depths.tolist() == [[5, 5, 5]]
    llm.engine.update_weights(first)
    assert defaults(llm) == ("kl", 2, 5, 5)
    model.save_pretrained(second, tokenizer=first)  # a tokenizer's checkpoint does not bring its own
    assert defaults(make_llm(second)) == ("gate", 0.5, 4, 4)


def test_a_later_num_loops_replaces_the_saved_depth(make_llm, tiny_llama, tmp_path):
    peft = pytest.importorskip("peft")
    base = tmp_path / "base"
    TrainableModel.from_pretrained(tiny_llama, loop_layers=(0, 1), num_loops=4).save_pretrained(base, **CHOSEN)
    assert defaults(make_llm(base, num_loops=5)) == ("kl", 2, 5, 5)
    for loops, wanted in ((None, ("kl", 2, 3, 4)), (5, ("kl", 2, 5, 5))):
        model = TrainableModel.from_pretrained(base, num_loops=loops)
        assert model.unroll(torch.tensor([[5]])).depths.item() == wanted[2]
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
        assert defaults(make_llm(tmp_path / "lora")) == wanted
    (tmp_path / "lora" / "generation_config.json").write_text('{"max_loops": 2}')
    assert defaults(make_llm(tmp_path / "lora")) == ("none", 1, 2, 5)
