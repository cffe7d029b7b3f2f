"""`loopserve eval` on files and on the demo."""

import csv
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from loopserve import SamplingParams
from loopserve.checkpoint import locate
from loopserve.engine import Engine
from loopserve.evaluation import plot, runner
from tests.families import INKLING, write_family

SUMS = {"12+34=": 46, "96+149-30=": 215, "512-87+260-5=": 680, "731+708=": 1439, "5+5=": 11}  # the last is wrong
TIMED = ("seconds", "tokens_per_second")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(path):
    return [{name: value for name, value in line.items() if name not in TIMED} for line in lines(path)]


@pytest.fixture
def sums(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{at},{prompt},{answer}\n" for at, (prompt, answer) in enumerate(SUMS.items()))
    (path := tmp_path / "sums.csv").write_text(f"id,prompt,answer\n{rows}")
    return path


@pytest.fixture
def evaluate(run, sums):
    """Runs on `sums` unless given another --input, and returns the result with the lines of --output."""

    def evaluate(*flags, status=0):
        result = run(
            "eval",
            "--input",
            sums,
            "--output",
            "out.jsonl",
            "--max-num-seqs",
            8,
            "--kv-cache-memory-bytes",
            "8MB",
            *flags,
        )
        assert result.status == status, result.err
        output = sums.with_name("out.jsonl")
        return result, lines(output) if output.exists() else None

    return evaluate


def test_each_setting_has_the_figures_of_a_run_of_its_own(evaluate, make_llm, tmp_path, monkeypatch):
    llm, loads, start = make_llm(), [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda self, config: (loads.append(config), start(self, config))[1])
    sweep = ("--exit-threshold", 0.2, "--exit-threshold", 1, "--max-loops", 4, "--max-loops", 2)
    result, found = evaluate(*sweep, "--max-tokens", 16, "--samples", "samples.jsonl")
    assert len(loads) == 1
    assert [(line["exit_threshold"], line["max_loops"]) for line in found] == [(0.2, 4), (1, 4), (0.2, 2), (1, 2)]

    def direct(**settings):
        outputs = llm.generate(list(SUMS), SamplingParams(temperature=0, max_tokens=16, **settings))
        samples = [output.outputs[0] for output in outputs]
        return samples, [sample.text.split("=")[-1] if sample.finish_reason == "stop" else None for sample in samples]

    full, samples = direct(exit_threshold=1)[1], lines(tmp_path / "samples.jsonl")
    for line, row in zip(found, result.out.splitlines()[1:], strict=True):
        outputs, numbers = direct(**{name: line[name] for name in ("exit_rule", "exit_threshold", "max_loops")})
        depths = [depth for sample in outputs for depth in sample.exit_depths[1:]]
        right = [number == str(answer) for number, answer in zip(numbers, SUMS.values(), strict=True)]
        changed = [now != before for now, before in zip(numbers, full, strict=True)]
        assert line["mean_loops"] == pytest.approx(sum(depths) / len(depths))
        assert line["kv_bytes_per_token"] == pytest.approx(line["mean_loops"] * llm.engine.info.record_bytes)
        assert line["interval"][0] <= line["accuracy"] == sum(right) / 5 < line["interval"][1]
        assert line["changed"] == sum(changed)
        assert line["truncated"] == sum(sample.finish_reason == "length" for sample in outputs)
        assert line["tokens"] == sum(len(sample.token_ids) for sample in outputs)
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        assert (
            row.startswith(line["setting"]) and f"{line['accuracy']:.1%}" in row and f"{line['mean_loops']:.2f}" in row
        )
        kept = [
            (each["id"], each["text"], each["correct"], each["changed"])
            for each in samples
            if each["setting"] == line["setting"]
        ]
        assert kept == list(zip("01234", (sample.text for sample in outputs), right, changed, strict=True))
    assert (found[1]["mean_loops"], found[1]["accuracy"], found[1]["truncated"]) == (4, 0.6, 1)
    assert found[3]["became_wrong"] > 0


def test_without_arguments_it_sweeps_the_demo_and_can_plot_it(run, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(
        "loopserve.evaluation.report.draw", lambda *given: figures.append(plot.draw(*given)) or figures[0]
    )
    result = run(
        "eval",
        "--limit",
        2,
        "--kv-cache-memory-bytes",
        "8MB",
        "--max-num-seqs",
        2,
        "--plot",
        tmp_path / "plot.png",
        "--output",
        "-",
    )
    found = [json.loads(line) for line in result.out.splitlines()]
    assert [line["setting"] for line in found] == [
        *("1 loop", "2 loops", "3 loops", "gate 0.2", "gate 0.5", "gate 0.8", "full depth")
    ]
    assert "Mean loops" in result.err and [line["accuracy"] for line in found[3:]] == [1] * 4
    points = [[line["mean_loops"], 100 * line["accuracy"]] for line in found]
    assert [curve.get_xydata().tolist() for curve in figures[0].axes[0].lines] == [points[3:], points[:3] + points[6:]]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_rules_take_their_own_thresholds_and_depths_may_pass_the_trained_one(evaluate):
    _, found = evaluate(
        "--exit-rule", "entropy=2,0.01", "--exit-rule", "confidence", "--exit-threshold", 0.9, "--limit", 2
    )
    assert [line["setting"] for line in found] == ["entropy 2", "entropy 0.01", "confidence 0.9", "full depth"]
    assert found[0]["mean_loops"] < found[1]["mean_loops"] < 4
    result, found = evaluate("--max-loops", 6, "--limit", 2, "--max-tokens", 12)
    assert "--loop-limit is raised to 6" in result.err
    assert [(line["mean_loops"], line["kv_saved"]) for line in found] == [(6, -0.5), (4, 0)]


def test_no_setting_finds_its_prompts_in_the_prefix_cache(evaluate, sums, monkeypatch):
    sums.write_text("prompt,answer\n111+222+333+4=,670\n")
    cached, run_prompts = [], runner.run_prompts

    def watched(*given, **more):
        for index, output in run_prompts(*given, **more):
            cached.append(output.num_cached_tokens if output.prompt else 0)
            yield index, output

    monkeypatch.setattr(runner, "run_prompts", watched)
    evaluate("--exit-threshold", "0.2,0.5", "--max-tokens", 2)
    assert set(cached) == {0}


FILES = {
    "a.csv": '\ufeffMy sums\r\n\r\nQuestion;Answer\r\n731+708=;"1,439.00"\r\n\r\n5+5=; 11\r\n',
    "a.tsv": "prompt\tanswer\n731+708=\t1439\n5+5=\t11\n",
    "a.txt": "question,answer\n731+708=,1439\n5+5=,11\n",
    "a.jsonl": '{"question": "731+708=", "answer": "Add.\\n#### 1,439"}\n{"prompt": "5+5=", "answer": [11, 12.0]}\n',
    "a.json": '[{"prompt_token_ids": [53, 43, 53, 61], "answer": 10}, {"prompt": "1-1=", "answer": 1}]',
    "b.jsonl": '{"messages": [{"role": "user", "content": "3-3"}], "answer": 0}\n'
    '{"body": {"prompt": "5+5="}, "answer": 1}',
}


@pytest.mark.parametrize("name", FILES)
def test_every_batch_format_can_hold_answers(evaluate, tmp_path, name):
    (tmp_path / name).write_text(FILES[name], newline="")
    (line,) = evaluate("--input", name, "--exit-threshold", 1)[1]
    assert (line["samples"], line["accuracy"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("flags", "right"),
    [((), 2), (("--match", "exact"), 1), (("--match", "number"), 2), (("--pattern", r"^(\d+)-"), 0), (("--chat",), 2)],
)
def test_the_way_to_compare_can_be_chosen(evaluate, sums, flags, right):
    sums.write_text("sum,gold\n96+149-30=,215\n1+2+3=,3+3=6\n")
    (line,) = evaluate("--prompt-column", "sum", "--answer-column", "Gold", "--max-loops", 4, *flags)[1]
    assert line["correct"] == right


def test_a_doubtful_answer_gets_a_note_and_leaves_the_others_as_they_are(evaluate, sums):
    sums.write_text("prompt;answer\n1+2+3=;6\n731+708=;1.439\n1+1=;two\n")
    result, (line,) = evaluate("--max-loops", 4)
    assert line["correct"] == 1
    assert "line 3: 1.439 is read with a decimal point" in result.err and "line 4: 'two' is not a number" in result.err


def test_several_samples_are_repeatable_and_csv_keeps_text_as_text(evaluate, sums, tmp_path):
    sums.write_text("prompt,answer,text\n12+34=,46,=1+1\n96+149-30=,215,b\n")
    flags = ("-n", 6, "--temperature", 3, "--max-tokens", 12, "--max-loops", 4, "--keep-column", "text")
    (line,) = evaluate(*flags, "--samples", "samples.csv")[1]
    rows = list(csv.DictReader((tmp_path / "samples.csv").open(encoding="utf-8-sig", newline="")))
    assert len(rows) == line["samples"] == 12 and rows[0]["input_text"] == "'=1+1"
    assert 0 < line["accuracy"] == sum(row["correct"] == "true" for row in rows) / 12 < line["pass_at_n"]
    first = (tmp_path / "samples.csv").read_bytes()
    evaluate(*flags, "--samples", "samples.csv")
    assert (tmp_path / "samples.csv").read_bytes() == first


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("prompt,gold\n1+1=,2\n", (), "no column named 'answer'"),
        ("prompt,answer\n1+1=,2\n1+2=,\n", (), "line 3: answer is missing or empty"),
        ("prompt;answer\n1+1=;2,5\n", (), "line 2: the answer '2,5' is not a number"),
        ("prompt,answer\n1+1=,2\n1+2=,#DIV/0!\n", (), "line 3: answer is '#DIV/0!'"),
        ("prompt,answer,Answer\n1+1=,2,3\n", (), "more than one field is named 'answer'"),
        ("1+1=\n", ("--input-format", "text"), "have no answers"),
        ('prompt,answer,sampling_params\n1+1=,2,"{""max_loops"": 2}"\n', (), "line 2: the sweep sets the loops"),
        ('prompt,answer,sampling_params\n1+1=,2,"{""n"": 2}"\n', (), "line 2: -n 2 would count one answer"),
        ('prompt,answer,sampling_params\n1+1=,2,"{""logprobs"": 0}"\n', (), "logprobs does not apply"),
        ("prompt,max_tokens\n1+1=,2\n", ("--perplexity",), "max_tokens does not apply"),
        ("prompt,answer,top_k\n1+1=,2,5\n", (), "line 2: top_k does nothing"),
        (None, ("-n", 8), "Raise --temperature"),
        (None, ("-n", 8, "--temperature", 1, "--top-k", 1), "greedy decoding"),
        (None, ("--exit-threshold", 2), "exit_threshold must be"),
        (None, ("--exit-threshold", "0,5"), "decimal point"),
        (None, ("--exit-rule", "entropie"), "--exit-rule must be"),
        (None, ("--exit-rule", "kl=0.1", "--exit-threshold", 0.5), "would not be used"),
        (None, ("--max-loops", 6, "--loop-limit", 5), "5 at most"),
        (None, ("--pattern", "("), "not a regular expression"),
        (None, ("--match", "pattern"), "needs --pattern"),
        (None, ("--plot", "plot.txt"), "must end in"),
        (None, ("--plot", "nowhere/plot.png"), "cannot write"),
        (None, ("--samples", "sums.csv"), "--samples sums.csv is the input file"),
        (None, ("--samples", "./out.jsonl"), "--output and --samples are both"),
        (None, ("--num-fewshot", 0), "needs --tasks"),
        (None, ("--tasks", "gsm8k"), "not both"),
        (None, ("--perplexity", "--temperature", 1), "does not apply to --perplexity"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_earlier_results(evaluate, sums, text, flags, cause):
    sums.write_text(text or sums.read_text())
    sums.with_name("out.jsonl").write_text('"earlier"\n')
    result, found = evaluate(*flags, status=1)
    assert cause in result.err and found == ["earlier"]


def test_bad_rows_can_be_skipped(evaluate, sums):
    sums.write_text(f"prompt,answer\n1+1=,2\n1+2=,\n{'1' * 5000},1\n")
    result, (line,) = evaluate("--skip-bad-rows", "--max-loops", 4)
    assert (line["samples"], result.err.count("Skipped")) == (1, 2)


def test_a_rule_that_the_model_lacks_is_refused(evaluate, tiny_llama):
    assert "'gate'" in evaluate("--model", tiny_llama, "--exit-rule", "gate", status=1)[0].err


def test_perplexity_follows_the_threshold_and_scores_every_token_of_a_long_text(evaluate, sums, make_llm):
    texts = ["96+149-30=245-30=215", "1+2+3=3+3=6"]
    sums.write_text("\n".join(["text", *texts]))
    _, found = evaluate("--perplexity", "--exit-threshold", 0.2, "--max-model-len", 12)
    llm, windows = make_llm(), [texts[0][:12], texts[0][11:], texts[1]]
    for line in found:
        params = SamplingParams(exit_threshold=line["exit_threshold"], logprobs=1)
        outputs = llm.score([[ord(text[0])] for text in windows], [list(text[1:].encode()) for text in windows], params)
        scores = [score for output in outputs for score in output.outputs[0].token_logprobs]
        assert line["tokens"] == len(scores) == 29
        assert line["perplexity"] == pytest.approx(math.exp(-sum(scores) / 29), rel=1e-4)
    assert found[0]["perplexity"] != found[1]["perplexity"] and found[0]["mean_loops"] < found[1]["mean_loops"] == 4

    sums.write_text("prompt,working\n96+149-30=,245-30=215\n")
    shallow, full = evaluate("--perplexity", "--answer-column", "working", "--max-loops", 1)[1]
    assert (full["tokens"], full["accuracy"]) == (10, 1) and full["perplexity"] < 1.1 < shallow["perplexity"]


def forced(reply, answer, prompt="1+1=", **settings):
    """A row whose constraint leaves the model only this reply."""
    settings["structured_outputs"] = {"choice": [reply]}
    return {"prompt": prompt, "answer": answer, "sampling_params": settings}


@pytest.fixture
def grade(evaluate, tmp_path):
    """Runs rows at full depth, and returns the line of --output with those of --samples."""

    def grade(rows, *flags):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (line,) = evaluate("--input", "rows.jsonl", "--max-loops", 4, "--samples", "samples.jsonl", *flags)[1]
        return line, lines(tmp_path / "samples.jsonl")

    return grade


def test_only_a_whole_answer_is_graded_without_its_thought_or_the_next_example(grade):
    rows = [
        (forced("46 is where we start", 46, max_tokens=3), None),
        (forced("<think>Lyon?</think>\nParis", "Paris"), "Paris"),
        (forced("<think>It is 7", 7), None),
        ({"prompt": "<think>\n3+4=", "answer": 7}, None),
        (forced("<think>8?\nQ: no</think>7\nQ: 1\nA: 2", 7, "Q: 2+2\nA: 4\nQ: 3+4\nA:"), "7"),
        (forced(" Rome\nQ: Peru\nA: Lima", "Rome", "Q: Chad\nA: N'Djamena\nQ: Italy\nA:", max_tokens=12), "Rome"),
        (forced("10\n6+6=12", 10, "2+2=4\n5+5="), "10"),
    ]
    line, samples = grade([row for row, _ in rows])
    assert [(each["extracted"], each["correct"]) for each in samples] == [(text, bool(text)) for _, text in rows]
    assert (line["truncated"], line["no_answer"]) == (1, 3)


def test_by_default_only_the_context_ends_an_answer(evaluate):
    one_loop = ("--hf-overrides", '{"total_ut_steps": 1}')
    (line,) = evaluate(*one_loop, "--limit", 1, "--ignore-eos", "--max-model-len", 266)[1]
    assert (line["tokens"], line["truncated"], line["correct"]) == (260, 1, 0)


def test_the_checkpoints_sampling_settings_are_not_read(evaluate, tmp_path):
    folder = shutil.copytree(locate("demo"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 9, "max_new_tokens": 1, "num_beams": 4}')
    assert evaluate("--model", folder, "--max-loops", 4, "--limit", 2)[1][0]["accuracy"] == 1


def test_a_row_is_sampled_and_graded_the_same_beside_any_other_rows(grade):
    rows = [forced("It is 12.", 12), {"prompt": "96+149-30=", "answer": 215}]
    others = [forced("x", name) for name in ("Paris", "Rome", "Oslo")]
    flags = ("--temperature", 5, "--max-tokens", 12)
    alone, beside = grade(rows, *flags)[1], grade(others + rows + rows[1:], *flags)[1]
    assert [(each["text"], each["correct"]) for each in alone] == [(b["text"], b["correct"]) for b in beside[3:5]]
    assert alone[0]["correct"] and beside[5]["text"] != beside[4]["text"]


def test_no_figure_depends_on_the_size_of_the_kv_pool(evaluate, sums):
    small = ("--kv-cache-memory-bytes", "100kB", "--max-loops", 4)
    sums.write_text("prompt,answer\n1+1=,2\n")
    assert evaluate(*small)[1][0]["accuracy"] == 1
    assert "filled the KV pool" in evaluate(*small, "--ignore-eos", status=1)[0].err
    sums.write_text(f"prompt,answer\n1+1=,2\n{'1+' * 100}1=,101\n")
    for flags in (), ("--perplexity",):
        error = evaluate(*small, "--skip-bad-rows", *flags, status=1)[0].err
        assert "line 3" in error and "raise kv_cache_memory_bytes" in error
    result, (line,) = evaluate(*small, "--perplexity", "--max-model-len", 12)
    assert line["truncated_contexts"] == 1 and "Contexts cut" in result.out


def test_a_journal_of_format_1_resumes_and_only_answers_that_end_elsewhere_run_again(evaluate, tmp_path, monkeypatch):
    """Its rows have mostly text answers, and one has a space before it. The journal lacks row 3."""
    fixture, rows, add = Path(__file__).parents[1] / "fixtures" / "eval-journal-1", [], runner.Journal.add
    flags = ("--input", fixture / "in.csv", "--max-loops", 4)
    evaluate(*flags)
    whole = untimed(tmp_path / "out.jsonl")
    (tmp_path / "out.jsonl").write_text("")
    before, _, after = (fixture / "unfinished.journal").read_text().rpartition("stop")
    (tmp_path / ".out.jsonl.journal").write_text(f"{before}length{after}")  # as if row 1 had reached 256 tokens
    monkeypatch.setattr(runner.Journal, "add", lambda journal, row: (rows.append(row.row), add(journal, row)))
    evaluate(*flags, "--resume")
    assert sorted(rows[:-1]) == [1, 3] and untimed(tmp_path / "out.jsonl") == whole

    shutil.copy(fixture / "whole.jsonl", tmp_path / "out.jsonl")
    shutil.copy(fixture / "whole.journal", tmp_path / ".out.jsonl.journal")
    result, found = evaluate(*flags, "--resume", "--plot", "plot.svg")
    assert "full depth" in result.out and found == lines(fixture / "whole.jsonl")


SWEEP = (
    "--exit-threshold",
    0.2,
    "--exit-threshold",
    0.5,
    "--samples",
    "samples.jsonl",
    "--max-num-seqs",
    1,
    "--max-tokens",
    3,
)
KILL_AFTER_TWO = """
import os, signal, sys
from loopserve.batch import journal
from loopserve.cli import main

add, count = journal.Journal.add, iter(range(1, 99))
journal.Journal.add = lambda *given: (add(*given), next(count) == 2 and os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


def test_after_ctrl_c_and_kill_9_a_run_does_only_the_rest_and_ends_like_an_unbroken_one(
    evaluate, sums, tmp_path, monkeypatch
):
    output, samples = tmp_path / "out.jsonl", tmp_path / "samples.jsonl"
    evaluate(*SWEEP)
    whole, rows, add = (untimed(output), samples.read_bytes()), [], runner.Journal.add

    def counted(journal, row):
        add(journal, row)
        rows.append(row.row)
        if len(rows) == 7:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(runner.Journal, "add", counted)
    result, found = evaluate(*SWEEP, status=130)
    assert "full depth" in result.out and "add --resume" in result.err and len(found) == 1
    flags = ["eval", "--device", "cpu", "-i", sums, "-o", output, "--kv-cache-memory-bytes", "8MB", *SWEEP, "--resume"]
    killed = subprocess.run([sys.executable, "-c", KILL_AFTER_TWO, *map(str, flags)], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    for flags, cause in (("--exit-threshold", 0.8), "--exit-threshold"), (("--match", "exact"), "--match"):
        assert f"{cause} changed" in evaluate(*SWEEP, "--resume", *flags, status=1)[0].err
    (other := tmp_path / "other.csv").write_text(sums.read_text().replace(",11", ",10"))
    assert "the answers changed" in evaluate(*SWEEP, "--resume", "--input", other, status=1)[0].err

    resumed, _ = evaluate(*SWEEP, "--resume")
    assert rows[:-1] == [*range(7), *range(9, 15)]
    assert (untimed(output), samples.read_bytes()) == whole

    monkeypatch.setattr(Engine, "__init__", None)
    again, _ = evaluate(*SWEEP, "--resume", "--plot", "late.svg")
    assert again.out == resumed.out and "gate, by threshold" in (tmp_path / "late.svg").read_text()


def test_a_complete_run_does_not_claim_a_samples_file_that_it_never_wrote(run, tmp_path):
    flags, other = ("eval", "--limit", 1, "--max-loops", 4, "--output", tmp_path / "out.jsonl"), tmp_path / "other.csv"
    assert run(*flags).status == 0
    other.write_text("data")
    done = run(*flags, "--samples", other, "--resume")
    assert done.status == 0 and "other.csv" not in done.err and other.read_text() == "data"


def test_a_model_with_fixed_loops_runs_at_full_depth_alone(evaluate, tmp_path):
    (folder := tmp_path / "inkling").mkdir()
    write_family("inkling", folder, loop_config=INKLING["loop_config"] | {"is_varloop": False})
    flags = "--model", folder, "--limit", 1, "--max-tokens", 2
    assert [line["setting"] for line in evaluate(*flags)[1]] == ["full depth"]
    assert "no token can exit early" in evaluate(*flags, "--exit-threshold", 0.5, status=1)[0].err
    refusal = evaluate(*flags, "--max-loops", 3, status=1)[0].err
    assert "max_loops (3) is not possible" in refusal and "raised" not in refusal
