"""examples/finetune.py, from a plain model to a looped one that exits by its gate."""

import json
import random

import pytest
import torch

from loopserve import SamplingParams
from loopserve.training import TrainableModel

LOOPED = ["--loop-layers", "0:1", "--num-loops", 3, "--loop-step", 0.5]


@pytest.fixture
def finetune(example, tiny_llama, tmp_path):
    rows = [json.dumps({"question": f"{number}+1=", "answer": f"is {number + 1}"}) for number in range(6)]
    (data := tmp_path / "data.jsonl").write_text("\n".join(rows))

    def run(output, *flags):
        usual = [
            "--model",
            tiny_llama,
            "--data",
            data,
            "--prompts",
            4,
            "--held-out",
            1,
            "--lr",
            0.02,
            "--device",
            "cpu",
        ]
        example("finetune").main(list(map(str, [*usual, "--output", tmp_path / output, *flags])))
        (folder,) = (tmp_path / output).iterdir()
        return folder, json.loads((folder / "progress.json").read_text())

    return run


def perplexities(progress, step):
    return {each["setting"]: each["perplexity"] for each in progress["held_out"] if each["step"] == step}


def test_a_plain_model_learns_its_answers_and_where_they_end(finetune, make_llm):
    folder, progress = finetune("plain", "--steps", 20, "--chat")
    assert list(perplexities(progress, 20)) == ["max_loops=1"]
    (output,) = make_llm(folder).chat([{"role": "user", "content": "2+1="}], SamplingParams(temperature=0))
    assert output.outputs[0].text[:3] == "is " and output.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 4]], ids=["whole", "lora"])
def test_a_looped_model_learns_at_every_depth_and_resumes(example, finetune, make_llm, monkeypatch, flags):
    pytest.importorskip("peft")
    flags, checkpoints = (
        [*flags, *LOOPED, "--steps", 6, "--loop-cost", 5, "--gate-lr", 10],
        example("common.checkpoints"),
    )
    folder, progress = finetune("unbroken", *flags)
    before, after = perplexities(progress, 0), perplexities(progress, 6)
    assert len(after) == 4 and all(after[setting] < before[setting] / 2 for setting in after)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, exit_threshold=0.5)
    assert make_llm(folder).generate("2+1=", params)[0].outputs[0].exit_depths == [3, 1, 1, 1]  # loops cost too much

    def save_and_stop(*arguments, save=checkpoints.save):
        save(*arguments)
        raise InterruptedError("stopped")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):
        patch.setattr(checkpoints, "save", save_and_stop)
        finetune("broken", *flags, "--save-every", 4)
    resumed, again = finetune("broken", *flags, "--resume")
    assert again == progress
    weights = (TrainableModel.from_pretrained(each).state_dict() for each in (folder, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_depths_vary_within_their_bounds(example):
    script, rng = example("finetune"), random.Random(0)
    drawn = {tuple(script.at_random_depths(script.Example([1], [2, 3]), 2, 4, rng).depths) for _ in range(100)}
    assert drawn == {(2, 2), (3, 3), (4, 2), (4, 3), (4, 4)}


def test_bad_input_is_refused_with_its_cause(finetune):
    for flags, cause in (
        (["--loop-cost", 0.1], "needs a model that loops"),
        (["--min-loops", 2], "--min-loops is above"),
        (["--answer-column", "result"], "no column named 'result'"),
    ):
        with pytest.raises(SystemExit, match=cause):
            finetune("run", *flags)
