"""Per-loop outputs and scoring, in the terminal and in results files."""

import csv
import json
import math
import os
import re
import select
import sys
import threading
import time

import pytest
from rich.cells import cell_len

from loopserve import SamplingParams
from loopserve.cli.loop_view import LoopView, compare_signal
from loopserve.cli.token_chooser import TokenChooser
from tests.checkpoints import write_tiny_llama
from tests.families import write_family

SUM = "96+149-30="


def titles(out):
    return re.findall(r"^token (\d+) (.+?): ", out, re.MULTILINE)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_chosen_token_has_a_row_for_each_loop(run, make_llm):
    params = SamplingParams(temperature=0, loop_logprobs=2, exit_rule="entropy", exit_threshold=0.2)
    loops = make_llm().generate(SUM, params)[0].outputs[0].loop_outputs[1]
    flags = "--loop-logprobs", 2, "--exit-rule", "entropy", "--exit-threshold", 0.2
    out = run("generate", SUM, *flags, "--show-token", 1).out
    assert f"token 1 '4': {len(loops)} of 4 loops; tokens leave at entropy < 0.2" in out and len(loops) < 4
    rows = re.findall(r"^ +(\d) +<?([\d.]+)%  (\S+) +(<|>=) +0.2 +(exit)? +'(.+?)' \S+%  '.+' \S+%$", out, re.MULTILINE)
    for number, (row, loop) in enumerate(zip(rows, loops, strict=True), 1):
        best = min(loop.logprobs.values(), key=lambda score: score.rank).decoded_token
        assert (row[0], *row[3:]) == (str(number), *(("<", "exit") if number == len(loops) else (">=", "")), best)
        assert float(row[1]) == pytest.approx(100 * math.exp(loop.logprobs[ord("4")].logprob), abs=0.1)
        assert float(row[2]) == pytest.approx(loop.exit_signal, abs=1e-3)


def test_a_pipe_gets_every_token_unless_some_are_chosen(run):
    assert titles(run("generate", "12+34=", "--loop-logprobs", 0).out) == [
        ("0", "'4'"),
        ("1", "'6'"),
        ("2", "'<|endoftext|>'"),
    ]
    out = run("generate", "12+34=", "--show-token", "-2,9", "--exit-rule", "kl").out
    assert titles(out) == [("1", "'6'")] and "with early exit off" in out and "no token 9" in out


@pytest.mark.parametrize(
    ("signal", "threshold", "shown"),
    [
        (0.49996, 0.5, "0.49996 <  0.5"),
        (0.99987, 0.9999, "0.99987 <  0.9999"),
        (0.699999988079071, 0.7, "0.700   >= 0.7"),  # which is 0.7 in float32
        (0.12344, 0.1234, "0.1234  >= 0.1234"),
    ],
)
def test_a_signal_has_the_digits_that_set_it_apart_from_its_threshold(signal, threshold, shown):
    assert compare_signal(signal, threshold) == shown


def test_a_scored_text_stays_text(run):
    out = run("generate", SUM, "--completion", "\x1b[2J\u4e2d", "--show-token", "0,1,4").out
    assert titles(out) == [("0", r"'\x1b'"), ("1", "'['"), ("4", r"b'\xe4'")]
    assert "\x1b" not in out and "(scored 7 tokens: logprob -" in out and "cut off" not in out


def test_a_model_of_one_loop_has_no_exit(run, tmp_path):
    out = run("generate", SUM, "-m", write_tiny_llama(tmp_path), "--max-tokens", 2, "--show-token", 1).out
    assert ": 1 loop\n" in out and "exit" not in out


def test_chat_shows_the_last_answers_tokens(run):
    _, out, err = run("chat", "--loop-logprobs", 1, stdin="/token 0\n12+34\n1+2\n/token 0\n/token x\n/token\n")
    assert titles(out) == [("0", "'3'"), ("0", "'3'"), ("1", "'<|endoftext|>'")]
    assert "needs an answer" in err and "by its number" in err
    assert "--loop-logprobs" in run("chat", stdin="1+2\n/token 0\n").err


def test_32_loops_fit_a_small_terminal(make_llm, tmp_path):
    llm = make_llm(write_family("huginn", tmp_path, mean_recurrence=32))
    params = SamplingParams(temperature=0, max_tokens=2, loop_logprobs=5)
    view = LoopView(llm.engine, params, llm.generate(SUM, params)[0].outputs[0])
    for width, height in ((24, 14), (40, 12), (80, 23)):
        chooser, seen = TokenChooser([view]), set()
        assert "exit" in chooser.render(width, height).plain
        for _ in view.table(0, width)[1]:
            lines = chooser.render(width, height).plain.splitlines()
            assert len(lines) <= height and max(map(cell_len, lines)) <= width
            seen |= {int(line[:4]) for line in lines if line[:4].strip().isdecimal() and "%" in line}
            chooser.move("up")
        assert seen == set(range(1, 33))
        assert sum(text.count("%") for text, _ in view.table(0, width)[1]) == 32 * 6


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_arrow_keys_choose_a_token_on_a_terminal(monkeypatch):
    import termios

    from loopserve.cli import main

    ours, theirs = os.openpty()
    shown, before = [b""], termios.tcgetattr(theirs)
    steps = [("token 0 '2'", b"\x1b[C\x1b[C"), ("token 2 '5'", b"\x1b[F\x1b[D"), ("token 9 '5'", b"\t")]
    steps += [("token 0 '4'", b"\x1b[C"), ("token 1 '6'", b"q")]

    def type_keys():
        deadline = time.monotonic() + 60
        while steps and time.monotonic() < deadline:
            if select.select([ours], [], [], 1)[0]:
                shown[0] += os.read(ours, 65536)
            if steps[0][0].encode() in shown[0]:
                os.write(ours, steps.pop(0)[1])
        if steps:
            os.write(ours, b"q\n")

    typist = threading.Thread(target=type_keys)
    with open(theirs) as keys, open(os.dup(theirs), "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", keys)
        patch.setattr(sys, "stdout", screen)
        typist.start()
        with pytest.raises(SystemExit) as ended:
            main(["generate", "--device", "cpu", SUM, "12+34=", "--loop-logprobs", "1"])
        typist.join()
        assert (ended.value.code, steps) == (0, []) and termios.tcgetattr(theirs) == before
    os.close(ours)


def test_results_hold_loop_outputs_only_where_asked(run, tmp_path):
    asking = {"prompt": SUM, "sampling_params": {"loop_logprobs": 1, "exit_rule": "kl", "exit_threshold": 2}}
    rows = write_lines(tmp_path / "in.jsonl", asking | {"loop_outputs": "a"}, {"prompt": SUM, "loop_outputs": "b"})
    for name in ("out.jsonl", "out.csv"):
        assert run("generate", "-i", rows, "-o", tmp_path / name, "--keep-column", "loop_outputs").status == 0
    asked, plain = read_lines(tmp_path / "out.jsonl")
    assert [len(loops) for loops in asked["loop_outputs"]] == asked["exit_depths"]
    assert [loops[-1]["logprobs"][0]["token_id"] for loops in asked["loop_outputs"]] == asked["token_ids"]
    assert [loop["exit_signal"] is None for loop in asked["loop_outputs"][0]] == [True, False, False, False]
    assert (asked["input_loop_outputs"], plain["loop_outputs"]) == ("a", "b")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        first, second = csv.DictReader(file)
    assert json.loads(first["loop_outputs"]) == asked["loop_outputs"]
    assert (second["loop_outputs"], second["input_loop_outputs"]) == ("", "b")


def test_openais_format_takes_the_flags_and_a_completion(run, tmp_path):
    pytest.importorskip("fastapi")
    chat = {"messages": [{"role": "user", "content": "12+34"}], "exit_threshold": 1.5}
    rows = write_lines(tmp_path / "in.jsonl", {"body": chat}, {"body": {"prompt": SUM, "completion": "99"}})
    assert run("generate", "-i", rows, "-o", tmp_path / "o", "--loop-logprobs", 1, "--exit-rule", "kl").status == 0
    first, second = (line["response"]["body"]["choices"][0] for line in read_lines(tmp_path / "o"))
    assert second["text"] == "99"
    for choice in (first, second):
        assert [len(loops) for loops in choice["loop_outputs"]] == choice["exit_depths"] != []


def test_a_column_of_completions_is_scored_only_on_request(run, tmp_path):
    rows, out = tmp_path / "in.csv", tmp_path / "out.jsonl"
    rows.write_text("prompt,Completion,other\n12+34=,46,1\n12+34=,47,1\n12+34=,,\n")
    assert run("generate", "-i", rows, "-o", out).status == 0
    assert [line["text"] for line in read_lines(out)] == ["46"] * 3
    scoring = "generate", "-i", rows, "-o", out, "--skip-bad-rows", "--completion-column"
    assert "line 4: 'completion' must hold a completion" in run(*scoring, "completion").err
    right, wrong = read_lines(out)
    assert (right["text"], wrong["text"]) == ("46", "47")
    assert sum(right["token_logprobs"]) > -0.1 and sum(wrong["token_logprobs"]) < -3
    assert "the completions" in run(*scoring, "other", "--resume").err
    assert "no column named 'answer'" in run(*scoring, "answer").err


def test_bad_requests_get_one_message(run, tmp_path):
    rows = write_lines(tmp_path / "in.jsonl", {"prompt": SUM, "sampling_params": {"loop_hidden_states": True}})
    for arguments, message in (
        (["-i", rows], "line 1: loop_hidden_states is for Python only"),
        (["--show-token", "first"], "by its number"),
        (["--show-token", 1, "-o", tmp_path / "out"], "is for the screen"),
        ([SUM, SUM, SUM, "--completion", 1, "--completion", 2], "2 for 3 prompts"),
        ([SUM, "--completion", ""], "the completion is empty"),
        ([SUM, "--completion-column", "answer"], "needs --input"),
    ):
        status, out, err = run("generate", *arguments)
        assert (status, out, len(err.splitlines())) == (1, "", 1) and message in err
    assert run("generate", "--loop-hidden-states").status == 2
