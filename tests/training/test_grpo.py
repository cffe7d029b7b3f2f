"""examples/grpo.py on a user's own data, with checkpoints."""

import json
import random
import shutil
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from loopserve.training import TrainableModel
from loopserve.training.resuming import read_state
from tests.checkpoints import DEMO, edit_config, edit_tensors

SUMS = [(968, 149), (585, 277), (834, 77), (65, 978), (756, 188), (309, 497), (47, 86)]


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "sums.csv").write_text("question;answer\n" + "".join(f"{a}+{b}=;{a + b}\n" for a, b in SUMS))
    return path


@pytest.fixture
def grpo(example, data):
    small = ["--data", data, "--steps", 2, "--prompts", 4, "--max-tokens", 5, "--held-out", 1, "--max-loops", 3]
    return lambda *flags: example("grpo").main(list(map(str, [*small, "--device", "cpu", *flags])))


def weights(model):
    return TrainableModel.from_pretrained(model).state_dict()


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2, "--loop-cost", 0.1]], ids=["whole", "lora"])
def test_a_resumed_run_ends_as_an_unbroken_one(example, grpo, tmp_path, monkeypatch, flags):
    pytest.importorskip("peft")
    pytest.importorskip("matplotlib")
    whole, broken, checkpoints = tmp_path / "whole", tmp_path / "broken", example("common.checkpoints")
    grpo(*flags, "--output", whole, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    def save_and_stop(*arguments, save=checkpoints.save):
        save(*arguments)
        raise InterruptedError("stopped")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):
        patch.setattr(checkpoints, "save", save_and_stop)
        grpo(*flags, "--output", broken, "--save-every", 1)
    with pytest.raises(SystemExit, match="step-1 is an earlier run's checkpoint"):
        grpo(*flags, "--output", broken)
    with pytest.raises(SystemExit, match="a change of --seed: it was 0, and is now 1"):
        grpo(*flags, "--output", broken, "--resume", "--seed", 1)
    grpo(*flags, "--output", broken, "--resume")
    if "--lora-rank" in flags:
        with pytest.raises(SystemExit, match="cannot be the base of another"):
            grpo(*flags, "--model", whole / "step-2")

    assert [path.name for path in broken.iterdir()] == ["step-2"]
    assert {path.suffix for path in broken.rglob("*.*")} <= {".json", ".safetensors", ".md"}
    first, second = (json.loads((run / "step-2" / "progress.json").read_text()) for run in (whole, broken))
    assert first == second and [each["step"] for each in first["held_out"]] == [0, 2]
    trained, demo = weights(whole / "step-2"), weights("demo")
    torch.testing.assert_close(weights(broken / "step-2"), trained, rtol=0, atol=1e-6)
    moved = {name for name in demo if not torch.equal(trained[name], demo[name])}
    assert "model.layers.0.mlp.up_proj.weight" in moved
    assert ("lm_head.weight" in moved) == ("--lora-rank" not in flags)
    assert ("model.early_exit_gate.weight" in moved) == ("--loop-cost" in flags)


def test_a_resume_needs_the_same_model_under_the_same_name(example, grpo, tmp_path):
    pytest.importorskip("peft")
    model = shutil.copytree(DEMO, tmp_path / "model")
    flags = ["--model", model, "--lora-rank", 2, "--output", tmp_path / "run", "--held-out", 0]
    grpo(*flags, "--steps", 1)
    for change, cause in (
        (lambda: edit_config(model, rope_theta=7), "the model's config"),
        (lambda: edit_tensors(model, lambda old: old | {"lm_head.weight": -old["lm_head.weight"]}), "adapter's base"),
        (lambda: (model / "chat_template.jinja").write_text("other"), "the tokenizer"),
    ):
        change()
        with pytest.raises(SystemExit, match=f"a change of .*{cause}"):
            grpo(*flags, "--resume")
        shutil.rmtree(model)
        shutil.copytree(DEMO, model)
    saved = json.loads((path := tmp_path / "run/step-1/progress.json").read_text())
    del saved["inputs"], saved["flags"]["encoding"], saved["flags"]["ignore_column"]  # as in its first format
    for name in ("reward", *example("grpo").FILTERS):
        del saved["flags"][name]
    path.write_text(json.dumps(saved))
    state = read_state(path.parent, "optimizer")["state"]
    shutil.rmtree(path.parent / "state")
    (path.parent / "optimizer").mkdir()
    tensors = {f"{index}.{name}": tensor for index in state for name, tensor in state[index].items()}
    save_file(tensors, path.parent / "optimizer/state.safetensors")
    grpo(*flags, "--resume")
    assert read_state(tmp_path / "run/step-2", "optimizer")["state"][0]["step"] == 2
    assert len({path.stat().st_mode for path in (tmp_path / "run/step-2").rglob("*.*")}) == 1


def test_a_users_reward_gets_each_row_and_its_filtered_samples(grpo, data, tmp_path, capsys):
    data.write_text("prompt,digit\n968+149=,7\n585+277=,7\n")
    code = "def share(sample, row):\n    return 5 * sample.text.count(row['digit']) - len(row['prompt'])\n"
    (path := tmp_path / "reward.py").write_text(code + "def broken(sample, row):\n    pass\n")
    flags = ["--top-k", 3, "--temperature", 9, "--output", tmp_path / "run", "--reward"]
    grpo(*flags, f"{path}:share", "--steps", 1, "--loop-cost", 0.1)
    (step,) = json.loads((tmp_path / "run/step-1/progress.json").read_text())["steps"]
    assert step["reward"] > -8 and (step["reward"] + 8) * 32 % 5 == 0 and 1 <= step["loops"] <= 3
    assert "held-out reward after" in capsys.readouterr().out
    assert not torch.equal(*(weights(each)["lm_head.weight"] for each in ("demo", tmp_path / "run/step-1")))
    for arguments, cause in (
        ([*flags, f"{path}:broken", "--resume", "--loop-cost", 0.1], "a change of --reward"),
        (["--reward", f"{path}:broken"], "returned None for .*line"),
        (["--reward", f"{path}:absent"], "FILE.py:NAME"),
    ):
        with pytest.raises(SystemExit, match=cause):
            grpo(*arguments)


def test_max_loops_may_be_above_the_models(grpo, tmp_path):
    grpo("--max-loops", 5, "--loop-cost", 0.1, "--steps", 1, "--output", tmp_path)
    assert json.loads((tmp_path / "step-1" / "config.json").read_text())["total_ut_steps"] == 4


def test_micro_batches_add_up_to_the_whole_gradient(example, make_llm):
    script, gradients = example("grpo"), []
    args = script.parse(["--max-loops", "3", "--held-out", "0", "--loop-cost", "0.1"])
    rng, model = random.Random(0), TrainableModel.from_pretrained("demo")
    rollouts = script.roll_out(make_llm(), example("grpo_tasks").Sums(args).draw(3, 0, rng), rng, args)
    optimizer = SimpleNamespace(step=lambda: gradients.append(model.model.norm.weight.grad), zero_grad=model.zero_grad)
    for args.micro_batch_tokens in (10_000, 100):
        script.learn(model, optimizer, rollouts, args)
    assert len(list(script.micro_batches(rollouts, 100))) > 2 and gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_the_exit_loss_is_the_expectation_over_the_loops_that_ran(example):
    ran = torch.tensor([[[1, 1, 1], [1, 1, 1], [1, 0, 0], [0, 0, 0]]], dtype=torch.bool)
    gates = torch.tensor([0.25, 0.5, 0.1]).logit().expand(1, 4, 3)
    scores = Namespace(loop_logprobs=-torch.tensor([4.0, 2.0, 1.0]) * ran, gate_logits=gates, loop_mask=ran)
    wanted = 0.25 * 4 + 0.375 * (2 + 0.5) + 0.375 * (1 + 1) + 4
    assert example("grpo").exit_loss(scores, 0.5).item() == pytest.approx(wanted)


def test_each_epoch_has_every_row_that_is_not_held_out(example, make_llm, data):
    tasks, args = example("grpo_tasks"), example("grpo").parse(["--data", str(data), "--held-out", "2"])
    rows = tasks.Rows(tasks.read_rows(args), make_llm(), args)
    drawn = [each.prompt for done in (0, 5) for each in rows.draw(5, done, None)]
    assert [each.prompt for each in rows.draw(6, 3, None)] == drawn[3:9] and drawn[:5] != drawn[5:]
    for epoch in (drawn[:5], drawn[5:]):
        assert sorted(epoch + [each.prompt for each in rows.held_out]) == sorted(f"{a}+{b}=" for a, b in SUMS)


def test_bad_input_is_refused_with_its_cause(grpo, data, tmp_path, tiny_llama):
    TrainableModel.from_pretrained().save_pretrained(tmp_path / "by_kl", exit_rule="kl", exit_threshold=0.1)
    for flags, cause in (
        (["--answer-column", "result"], "no column named 'result'"),
        (["--output", tmp_path / "new", "--resume"], "no checkpoint to resume"),
        (["--plot", "plot.txt"], "must end in"),
        (["--held-out", 7], "leaves no prompt"),
        (["--model", tiny_llama, "--loop-cost", 1], "has none"),
        (["--model", tmp_path / "by_kl", "--loop-cost", 1], "defaults to kl"),
    ):
        with pytest.raises(SystemExit, match=cause):
            grpo(*flags)
    data.write_text("prompt,answer\n1+2=,3\n2+2=,\n")
    with pytest.raises(SystemExit, match="line 3: answer is missing"):
        grpo()
