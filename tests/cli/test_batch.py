"""`loopserve generate --input FILE --output FILE`."""

import gc
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import loopserve
from loopserve import LLM, SamplingParams
from loopserve.batch.interrupts import Interrupt
from loopserve.batch.runner import run_prompts
from loopserve.engine import Engine

RANDOM_MODEL = Path(__file__).parents[1] / "fixtures" / "ouro-random"


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("id;Prompt\n1;96+149-30=\n2;12+34=\n", encoding="utf-8-sig")
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "results.jsonl"


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_the_collector_passes_over_what_was_loaded_while_a_batch_runs(run, source, target, monkeypatch):
    frozen, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: frozen.append(gc.get_freeze_count()) or step(engine))
    assert run("generate", "--input", source, "--output", target, "--max-tokens", 1).status == 0
    assert min(frozen) > 10_000 > gc.get_freeze_count()


def test_results_keep_the_order_of_the_input(run, source, target):
    target.write_text("an earlier run\n")
    status, out, err = run("generate", "--input", source, "--output", target)
    assert (status, out) == (0, "")
    assert f"Wrote 2 results to {target}" in err
    slow, quick = records(target)
    assert (slow["prompt"], slow["text"]) == ("96+149-30=", "245-30=215")
    assert len(quick.pop("exit_depths")) == 3
    assert quick == {
        "prompt_index": 1,
        "id": "2",
        "prompt": "12+34=",
        "text": "46",
        "token_ids": [*b"46", 256],
        "finish_reason": "stop",
    }


def test_each_sample_has_a_line_with_its_scores(run, source, target):
    run("generate", "-i", source, "-o", target, "--n", 2, "--logprobs", 2, "--prompt-logprobs", 1)
    lines = records(target)
    assert [(line["prompt_index"], line["sample_index"]) for line in lines] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for line in lines:
        assert [position[0]["token_id"] for position in line["logprobs"]] == line["token_ids"]
        assert [position[0]["logprob"] for position in line["logprobs"]] == pytest.approx(line["token_logprobs"])
        assert len(line["prompt_logprobs"]) == len(line["prompt_token_ids"])
        assert line["prompt_logprobs"][0] is None


def test_a_checkpoint_without_a_tokenizer_takes_ids_through_pipes(run):
    case = json.loads((RANDOM_MODEL / "expected.json").read_text())["cases"][0]
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in case["params"].items()
    ]
    arguments = ["--model", RANDOM_MODEL, "--input", "-", *flags]
    line = json.dumps({"prompt_token_ids": case["prompt_token_ids"]})
    result = json.loads(run("generate", *arguments, "--output", "-", stdin=line).out)
    for name in ("prompt_token_ids", "token_ids", "exit_depths"):
        assert result[name] == case[name]
    assert " ".join(map(str, case["token_ids"])) in run("generate", *arguments, stdin=line).out.splitlines()


@pytest.mark.parametrize("earlier", [None, "an earlier run\n"])
def test_a_refused_run_leaves_the_output_as_it_was(run, tmp_path, target, earlier):
    source = tmp_path / "in.jsonl"
    source.write_text('{"prompt": "1+1="}\n\n{"prompt_token_ids": [99999]}\n')
    if earlier:
        target.write_text(earlier)
    status, _, err = run("generate", "-i", source, "-o", target)
    assert status == 1
    assert f"{source}, line 3: " in err
    assert (target.read_text() if target.exists() else None) == earlier


def test_a_bad_output_is_refused_before_the_model_loads(run, source, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(source)
    before = source.read_bytes()
    for path, message in [(link, "is the input file"), (tmp_path, "cannot write"), (tmp_path / "a/b", "cannot write")]:
        status, _, err = run("generate", "-i", source, "-o", path, "--model", tmp_path / "absent")
        assert status == 1
        assert message in err
    assert source.read_bytes() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gets_a_message(run, source):
    status, _, err = run("generate", "-i", source, "-o", "/dev/full")
    assert (status, err) == (1, "error: cannot write /dev/full: No space left on device\n")


def test_failed_answers_are_reported_and_fail_the_run(run, source, target, tmp_path):
    model = shutil.copytree(Path(loopserve.__file__).parent / "demo", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    save_file({name: tensor * math.nan for name, tensor in weights.items()}, model / "model.safetensors")
    for destination in ([], ["-o", target]):
        status, _, err = run("generate", "-m", model, "-i", source, "--prompt-logprobs", 1, *destination)
        assert status == 1
        assert "error: 2 answers failed" in err
    assert [(line["finish_reason"], "not finite" in line["error"]) for line in records(target)] == [("error", True)] * 2


def test_the_engine_holds_a_bounded_number_of_requests():
    finished, held = [], []
    with LLM(device="cpu", max_num_seqs=2) as llm:
        for index, output in run_prompts(llm.engine, ["1+1="] * 12, SamplingParams(max_tokens=2), Interrupt()):
            stats = llm.engine.stats()
            held.append(stats.slots_used + stats.waiting)
            finished += [index] * output.finished
    assert sorted(finished) == list(range(12))
    assert 2 < max(held) <= 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_results_that_finished_out_of_order(tmp_path, target, number):
    source = tmp_path / "in.txt"
    # The stop string ends all but the second. The third ends before the first, so it waits behind the second.
    source.write_text("96+149-30=\n1+1=\n200+15=\n")
    flags = ["--device", "cpu", "--ignore-eos", "--stop", "215", "--max-tokens", "2000"]
    command = [sys.executable, "-m", "loopserve", "generate", "-i", source, "-o", target, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (target.exists() and target.stat().st_size):
            time.sleep(0.01)
        process.send_signal(number)
        assert process.stderr.read() == f"Interrupted: kept 2 of 3 results in {target}\n"
    assert process.returncode == 130
    assert [(line["prompt_index"], line["text"]) for line in records(target)] == [(0, "245-30="), (2, "")]
