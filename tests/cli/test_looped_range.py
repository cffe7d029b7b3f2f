"""`generate` and `eval` on a Llama with a looped range of layers."""

import json

import pytest

from loopserve import SamplingParams
from tests.checkpoints import write_tiny_llama

LOOP = ("--loop-layers", "1:2", "--num-loops", 4, "--loop-step", 0.5)


@pytest.fixture
def command(run, tmp_path):
    """Runs a command into out.jsonl, and returns its result and that file's lines."""
    (model := tmp_path / "model").mkdir()
    write_tiny_llama(model)
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("prompt,answer\nab,x\n")

    def command(name, *flags):
        sizes = ("--max-tokens", 4, "--max-num-seqs", 2, "--kv-cache-memory-bytes", "8MB")
        result = run(name, "-m", model, "-i", source, "-o", output, *sizes, *flags)
        return result, [json.loads(line) for line in output.read_text().splitlines()]

    return command


def test_generate_gives_the_tokens_of_the_same_options_in_python(command, make_llm, tmp_path):
    _, (line,) = command("generate", *LOOP, "--logprobs", 0)
    llm = make_llm(tmp_path / "model", loop_layers=(1, 2), num_loops=4, loop_step=0.5)
    sample = llm.generate("ab", SamplingParams(temperature=0, max_tokens=4, logprobs=0))[0].outputs[0]
    assert (line["token_ids"], line["exit_depths"]) == (sample.token_ids, [4] * 4)
    assert line["token_logprobs"] == pytest.approx(sample.token_logprobs, abs=1e-4)


def test_eval_sweeps_its_loops_and_its_rules(command):
    _, lines = command("eval", *LOOP)
    assert [(line["setting"], line["mean_loops"]) for line in lines] == [
        *(("1 loop", 1), ("2 loops", 2), ("3 loops", 3), ("full depth", 4))
    ]
    result, (early, full) = command("eval", *LOOP, "--exit-rule", "entropy=100", "--max-loops", 6)
    assert "The model has 4 loops, so --loop-limit is raised to 6" in result.err
    assert (early["setting"], early["mean_loops"], full["mean_loops"]) == ("entropy 100, max 6 loops", 1, 4)
    assert early["kv_saved"] > full["kv_saved"] == 0


@pytest.mark.parametrize("name", ["generate", "eval"])
def test_resume_refuses_other_loops(command, name):
    _, lines = command(name, *LOOP)
    for flag, value in (("--loop-layers", "0:1"), ("--num-loops", 3), ("--loop-step", 0.25)):
        result, kept = command(name, *LOOP, flag, value, "--resume")
        assert (result.status, f": {flag} changed" in result.err, kept) == (1, True, lines)
    assert "nothing to resume" in command(name, *LOOP, "--resume")[0].err
