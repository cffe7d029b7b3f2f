"""`loopserve eval` over looped ranges, added to an earlier sweep, and with several samples."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from loopserve.batch.journal import Journal
from loopserve.checkpoint import TensorFiles
from loopserve.config import EngineConfig
from loopserve.engine import Engine
from loopserve.evaluation import plot
from loopserve.evaluation.ranges import PLAIN, Ranges
from tests.checkpoints import write_tiny_llama
from tests.cli.test_eval import TIMED, lines

OUT = Path("out.jsonl")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def evaluate(run, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("prompt,answer\nab,x\ncd,y\n")

    def evaluate(*flags, status=0):
        sizes = ("--max-num-seqs", 8, "--max-num-batched-tokens", 16, "--kv-cache-memory-bytes", "1MB")
        result = run("eval", "-m", llama, "-i", "in.csv", "-o", OUT, *sizes, *flags)
        assert result.status == status, result.err
        return result

    return evaluate


@pytest.fixture
def calls(monkeypatch):
    """Wraps a method, and returns the list of its calls' arguments."""

    def watch(owner, name):
        seen, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *given: (seen.append(given), method(self, *given))[1])
        return seen

    return watch


@pytest.fixture
def figures(monkeypatch):
    """The figures that were drawn. They are not rendered, which is slow."""
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, _: drawn.append(figure))
    return drawn


def chosen(path=OUT):
    return [(line["loop_layers"], line["loop_step"], line["max_loops"]) for line in lines(path)]


def test_each_range_has_the_figures_of_its_own_run_and_the_weights_are_read_once(evaluate, calls, figures):
    reads, starts, changes = calls(TensorFiles, "read"), calls(Engine, "__init__"), calls(Engine, "change_loops")
    flags = ("--perplexity", "--answer-column", "answer")
    result = evaluate(*flags, "--loop-layers", "all", "--loop-step", "1,0.5", "--max-loops", 3, "--plot", "map.png")
    spans = [[0, 1], [1, 2], [0, 2]]
    assert chosen() == [(None, None, 1)] + [(span, step, n) for step in (1, 0.5) for span in spans for n in (3, 2)]
    assert (len(reads), len(starts), len(changes)) == (1, 1, 7)
    plain, *found = lines(OUT)
    assert [line["mean_layers"] for line in (plain, *found[:6])] == [2, 4, 3, 4, 3, 6, 4]
    assert len({line["value"] for line in (plain, *found)}) == 13

    best = min(found, key=lambda line: line["value"])
    assert "The best range is {}:{}, step {:g}".format(*best["loop_layers"], best["loop_step"]) in result.err
    assert [row.split("  ")[0] for row in result.out.splitlines()[1:3]] == ["plain", "0:1, step 1, 3 loops"]
    maps = {axes.get_title("left").splitlines()[1]: axes.images[0] for axes in figures[0].axes if axes.images}
    cells = [line["value"] for line in found[6::2]]
    assert len(maps) == 4 and all(image.norm(plain["value"]) == 0.5 for image in maps.values())
    np.testing.assert_equal(maps["Step 0.5, 3 loops"].get_array().filled(np.nan), [cells[:2], [cells[2], np.nan]])

    for own, swept in (
        ((), [plain]),
        (("--loop-layers", "1:2", "--loop-step", 0.5, "--max-loops", 3), found[8:10]),
        (("--loop-layers", "0:2", "--max-loops", 3), found[4:6]),
    ):
        evaluate(*flags, *own)
        untimed = dict.fromkeys(TIMED)
        assert [line | untimed for line in lines(OUT)] == [line | untimed for line in swept]


def test_ranges_can_be_described_by_their_lengths_and_a_stride(llama):
    config = EngineConfig(model=llama, hf_overrides={"num_hidden_layers": 7})

    def spans(**choice):
        plain, *others = Ranges(**choice).shapes(config)
        assert plain == PLAIN
        return " ".join("{}:{}".format(*loops.loop_layers) for loops in others)

    assert len(spans(takes_all=True).split()) == 28
    assert spans(takes_all=True, stride=3) == "6:7 0:3 3:6 3:7 0:6 0:7"
    assert spans(lengths=[(2, 2), (5, 6)], stride=2) == "0:2 2:4 4:6 0:5 2:7 0:6"
    assert spans(spans=[(2, 6)], lengths=[(3, 3)]) == "2:5 3:6"


def test_a_saved_range_with_a_gate_is_swept_by_step_beside_the_plain_model(evaluate, llama):
    flags = ("--perplexity", "--answer-column", "answer")
    evaluate(*flags)
    (plain,), config = lines(OUT), Path(shutil.copytree(llama, "saved"), "config.json")
    loops = {"model_type": "looped_llama", "loop_layers": [1, 2], "num_loops": 3, "loop_step": 0.25}
    config.write_text(json.dumps(json.loads(config.read_text()) | loops))
    evaluate(*flags, "-m", "saved", "--loop-step", "1,0.5", "--hf-overrides", '{"add_gate": true}')
    assert chosen() == [(None, None, 1), ([1, 2], 1, 3), ([1, 2], 0.5, 3)] and lines(OUT)[0]["value"] == plain["value"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--loop-layers", "0:1,1:3"), "the end of loop_layers"),
        (("--loop-layers", "0-1"), "such as 12:18, or all"),
        (("--loop-layers", "all,0:1"), "no other beside it"),
        (("--loop-length", 3), "more than the 2 layers"),
        (("--loop-length", "2-1"), "the end of --loop-length"),
        (("--loop-layers", "0:1", "--loop-stride", 2), "needs --loop-length"),
        (("--loop-layers", "0:1", "--loop-step", "1,0"), "loop_step must be"),
        (("--loop-step", "1,0.5"), "need loop_layers"),
        (("--loop-layers", "all", "-m", "demo"), "has no option loop_layers"),
        (("--loop-layers", "all", "-pp", 2), "cannot run in a pipeline"),
        (("--extend", "-o", "-"), "--extend needs --output"),
        (("--extend",), "missing or damaged"),
    ],
)
def test_bad_ranges_are_refused_before_the_model_is_loaded(evaluate, calls, flags, cause):
    starts = calls(Engine, "__init__")
    OUT.write_text("earlier")
    assert cause in evaluate(*flags, status=1).err and (OUT.read_text(), starts) == ("earlier", [])


CHOICES = ("--choice", "x", "--choice", "y", "--choice", "z")


def test_an_extended_sweep_runs_only_what_is_new_and_keeps_the_rest(evaluate, calls, monkeypatch):
    flags, samples = (*CHOICES, "--samples", "samples.csv"), Path("samples.csv")
    evaluate(*flags, "--loop-layers", "0:1,1:2")
    before, rows, add = (OUT.read_bytes(), samples.read_bytes()), [], Journal.add

    def counted(journal, row):
        add(journal, row)
        rows.extend([row.row] * (row.row >= 0))
        if len(rows) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    more = (*flags, "--loop-layers", "1:2,0:2", "--max-loops", 3, "--max-num-seqs", 1)
    assert "give --extend" in evaluate(*more, "--resume", status=1).err
    assert "--match changed" in evaluate(*more, "--extend", "--match", "exact", status=1).err
    monkeypatch.setattr(Journal, "add", counted)
    evaluate(*more, "--extend", status=130)
    assert len(chosen()) == 4
    with samples.open("a") as file:
        file.write("half a li")
    changes = calls(Engine, "change_loops")
    table = evaluate(*more, "--extend").out
    assert chosen()[3:] == [([1, 2], 1, 3), ([0, 2], 1, 3), ([0, 2], 1, 2)] and len(rows) == 6
    assert all(loops["loop_layers"] == [0, 2] for loops, _ in changes)
    assert OUT.read_bytes().startswith(before[0]) and samples.read_bytes().startswith(before[1])
    assert Path("samples.previous.csv").read_text().endswith("half a li")

    records, results = list(csv.DictReader(samples.open(encoding="utf-8-sig", newline=""))), lines(OUT)
    texts = {}
    for record in records:
        texts.setdefault((record["loop_layers"], record["max_loops"]), []).append(record["text"])
    assert len(records) == 12 and len({tuple(each) for each in texts.values()}) > 1
    for line in results[1:]:
        own, full = (texts[str(line["loop_layers"]), str(loops)] for loops in (line["max_loops"], 2))
        assert line["changed"] == sum(map(str.__ne__, own, full))
        moves = [(now == right) - (was == right) for now, was, right in zip(own, texts["", "1"], "xy", strict=True)]
        assert (line["gained_on_plain"], line["lost_to_plain"]) == (moves.count(1), moves.count(-1))

    monkeypatch.setattr(Engine, "__init__", None)
    assert evaluate(*more, "--extend").out == table and lines(OUT) == results


def test_a_stopped_sweep_takes_other_ranges_and_a_late_samples_file(evaluate, monkeypatch):
    flags, add = ("--perplexity", "--answer-column", "answer", "--max-num-seqs", 1), Journal.add

    def stop(journal, row):
        add(journal, row)
        if row.row == 4:  # the first prompt under 1:2
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stop)
        evaluate(*flags, "--loop-layers", "0:1,1:2", status=130)
    kept = lines(OUT)
    evaluate(*flags, "--loop-layers", "0:1,0:2", "--extend", "--samples", "late.jsonl")
    extended = lines(OUT)
    assert extended[:2] == kept and len(lines(Path("late.jsonl"))) == 6
    evaluate(*flags, "--loop-layers", "0:2", "--max-loops", 2)
    assert lines(OUT)[0]["value"] == extended[2]["value"]


def test_results_of_format_1_are_not_mixed_with_new_ones(run, tmp_path):
    fixture, output = Path(__file__).parents[1] / "fixtures" / "eval-journal-1", tmp_path / "out.jsonl"
    pairs = [(fixture / "whole.jsonl", output), (fixture / "whole.journal", tmp_path / ".out.jsonl.journal")]
    for pair in pairs:
        shutil.copy(*pair)
    result = run("eval", "-i", fixture / "in.csv", "-o", output, "--max-loops", 2, "--extend")
    assert result.status == 1 and "an earlier version" in result.err
    assert all(stored.read_bytes() == copy.read_bytes() for stored, copy in pairs)


def test_votes_and_pass_at_k_are_shown_against_the_layers_that_they_take(evaluate, figures):
    flags = ("-n", 3, "--temperature", 4, "--samples", "samples.jsonl", "--plot", "votes.png")
    header = evaluate(*CHOICES, *flags, "--loop-layers", "0:1,0:2").out.splitlines()[0]
    assert "Majority  Pass@n  Layers/prompt" in header
    found, samples = lines(OUT), lines(Path("samples.jsonl"))
    for line, layers, loops in zip(found, (2, 3, 4), (1, 2, 2), strict=True):
        own = [each for each in samples if each["loop_layers"] == line["loop_layers"]]
        right = [sum(each["correct"] for each in own[at : at + 3]) for at in (0, 3)]
        differ = [len({each["text"] for each in own[at : at + 3]}) == 3 for at in (0, 3)]
        majority = fmean(1 / 3 if all_differ else hits > 1 for hits, all_differ in zip(right, differ, strict=True))
        tokens = sum(len(each["token_ids"]) for each in own) / 2
        assert (line["k"], line["loops_at_n"], line["layers_at_n"]) == ([1, 2, 3], loops * tokens, layers * tokens)
        assert line["layers_at_k"] == pytest.approx([k * layers * tokens / 3 for k in (1, 2, 3)])
        assert line["majority_at_k"][::2] == pytest.approx([line["accuracy"], majority])
        assert line["pass_at_k"][::2] == pytest.approx([line["accuracy"], line["pass_at_n"]])
    assert any(0 < line["majority_at_n"] < line["pass_at_n"] for line in found)

    panels = {axes.get_title("left").partition("\n")[2]: axes for axes in figures[0].axes}
    for title, field in ("Majority vote of k samples", "majority_at_k"), ("pass@k", "pass_at_k"):
        wanted = [(line["layers_at_k"], [100 * share for share in line[field]]) for line in found]
        assert sorted(tuple(map(list, curve.get_data())) for curve in panels[title].lines) == sorted(wanted)
    (curve,) = plot.draw(found[1:2], "$x$").axes[1].lines
    assert list(curve.get_xdata()) == found[1]["loops_at_k"]
