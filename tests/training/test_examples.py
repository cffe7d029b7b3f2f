import itertools
import random
import re

import torch

from loopserve.engine import Engine
from loopserve.training import TrainableModel


def table_rows(text):
    rows = re.findall(r"^\| (\S+) +\| +([\d.]+)% \| +(\S+) \|$", text, re.MULTILINE)
    return {setting: (float(right), float(loops)) for setting, right, loops in rows}


def test_sums_are_worked_correctly(example):
    sums = example("sums")
    for prompt, answer in sums.draw_sums(500, random.Random(0)):
        lines = [[int(term) for term in re.findall(r"[+-]?\d+", line)] for line in (prompt + answer).split("=")]
        assert 2 <= len(lines) == len(lines[0]) <= 6
        assert lines[1:] == [[line[0] + line[1], *line[2:]] for line in lines[:-1]]
        assert all(line[0] >= 0 for line in lines)
        assert len(answer) < sums.MAX_ANSWER_TOKENS


def test_demo_accuracy_prints_a_table_and_plots_it(example, tmp_path, capsys):
    example("demo_accuracy").main(["--sums", "3", "--device", "cpu", "--plot", str(tmp_path / "plot.png")])
    rows = table_rows(capsys.readouterr().out)
    assert rows["exit_threshold=1.0"] == (100, 4)
    assert rows["max_loops=1"] == (0, 1)
    assert rows["exit_threshold=0.5"][0] == 100 and 2 < rows["exit_threshold=0.5"][1] < 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_train_demo_learns_and_saves_a_folder_that_the_engine_grades(example, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(example("sums"), "THRESHOLDS", (0.5,))
    script = example("train_demo")
    script.main(["--steps", "24", "--batch-size", "4", "--sums", "2", "--device", "cpu", "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first - 1
    assert list(table_rows(printed)) == ["exit_threshold=0.5"]
    trained, demo = (TrainableModel.from_pretrained(model).state_dict() for model in (tmp_path, "demo"))
    assert {name: x.shape for name, x in trained.items()} == {name: x.shape for name, x in demo.items()}


def test_grpo_writes_new_weights_into_a_suspended_engine(example, capsys, monkeypatch):
    norms, update = [], Engine.update_weights

    def watched_update(engine, model):
        assert engine.is_suspended
        norms.append(model.get_parameter("model.norm.weight").detach().clone())
        update(engine, model)

    monkeypatch.setattr(Engine, "update_weights", watched_update)
    example("grpo").main(["--steps", "2", "--prompts", "8", "--held-out", "4", "--device", "cpu"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["held-out", "step", "step", "held-out"]
    assert len(norms) == 3 and not any(torch.equal(*pair) for pair in itertools.pairwise(norms))
