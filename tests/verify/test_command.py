"""`loopserve verify` as a user meets it."""

import pytest

from loopserve.cli import main
from tests.checkpoints import OURO_RANDOM


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["verify", "--device", "cpu", "--max-tokens", "8", *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_it_adds_the_users_prompts_and_prints_a_table(run, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "12+34="}\n{"prompt_token_ids": [49, 43, 50, 61]}\n')
    status, out, _ = run("--input", tmp_path / "sums.jsonl", "--arm", "concurrency-4", "--arm", "eager")
    assert status == 0
    assert "to within 0.001 with 30 requests run alone" in out
    (row,) = (line.split() for line in out.splitlines() if line.startswith("concurrency-4"))
    assert (row[1], row[3:6], row[-1]) == ("34", ["0", "0", "0"], "ok")
    assert "eager: not run" in out and out.endswith("Passed: no differences in 1 of 2 arms.\n")


def test_a_failed_arm_gives_its_reason_and_status_1(run):
    status, out, _ = run("--arm", "gate", "--exit-threshold", 1, "--hf-overrides", '{"max_position_embeddings": 40}')
    assert status == 1
    assert "FAILED" in out and "gate: the gate gave every token one depth" in out


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        (["--arm", "speed"], "1+1=", "each arm must be one of 'concurrency-1'"),
        (["--max-tokens", 2], "1+1=", "max_tokens must be an integer of at least 8"),
        (["--max-tokens", 2040], "1+1=", "leaves too few of the model's 2048 positions"),
        (["--dtype", "bfloat16"], "1+1=", "only in float32"),
        (["--model", OURO_RANDOM], "1+1=", "line 1: the checkpoint has no tokenizer.json"),
        ([], "1" * 3000, "line 1: the prompt is too long"),
        (["--input-format", "jsonl"], '{"prompt": "1", "seed": 1}', "line 1: verify chooses the settings"),
        (["--input-format", "jsonl"], '{"messages": [{"role": "user"}]}', "line 1: verify takes a prompt as text"),
    ],
    ids=["arm", "short", "long", "dtype", "text", "prompt", "setting", "conversation"],
)
def test_bad_input_is_refused_before_any_work(run, tmp_path, arguments, line, message):
    (tmp_path / "prompts.txt").write_text(line)
    status, out, err = run("--input", tmp_path / "prompts.txt", *arguments)
    assert (status, out) == (1, "")
    assert message in err
