"""The commands of docs/looping.md, from a plain model to a looped one in service."""

import json
from pathlib import Path

import pytest

from loopserve.cli import main

ROWS = [{"question": f"{number}+1=", "answer": f"is {number + 1}"} for number in range(4)]
CHOSEN = 0.5


def loopserve(command):
    with pytest.raises(SystemExit) as ended:
        main(command.split())
    assert ended.value.code == 0


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_plain_model_is_looped_tuned_and_served_as_chosen(example, tiny_llama, tmp_path, monkeypatch, device):
    for package in ("fastapi", "uvicorn", "prometheus_client", "openai"):
        pytest.importorskip(package)
    from tests.server.harness import Served

    monkeypatch.chdir(tmp_path)
    for name in ("LOOPSERVE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    Path("plain").symlink_to(tiny_llama)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    engine = f"--device {device} --max-num-seqs 8 --max-num-batched-tokens 96 --kv-cache-memory-bytes 8MB"
    evaluate = f"eval --input rows.jsonl --chat --answer-column answer {engine}"

    loopserve(f"{evaluate} --model plain --perplexity --loop-length 1 --num-loops 3 --loop-step 0.33 -o layers.jsonl")
    plain, *ranges = lines("layers.jsonl")
    assert [each["loop_layers"] for each in (plain, *ranges)] == [None, [0, 1], [1, 2]]
    best = min(ranges, key=lambda each: each["value"])

    loops = "--loop-layers {}:{} --num-loops 3 --loop-step 0.33".format(*best["loop_layers"])
    training = f"--steps 8 --prompts 4 --lr 0.01 --held-out 0 --loop-cost 1 --device {device}"
    example("finetune").main(f"--model plain --data rows.jsonl --chat {loops} {training} --output looped".split())

    tuned = "looped/step-8"
    loopserve(f"{evaluate} --model {tuned} --perplexity --exit-threshold {CHOSEN} -o exits.jsonl")
    exits = {each["exit_threshold"]: each for each in lines("exits.jsonl")}
    assert all(each["loop_layers"] == best["loop_layers"] for each in exits.values())
    assert exits[CHOSEN]["value"] < best["value"] / 2
    assert exits[CHOSEN]["mean_loops"] < exits[1]["mean_loops"] == 3

    loopserve(f"set-defaults {tuned} --exit-threshold {CHOSEN}")

    def served_depths(engine, settings, listener):
        server = Served(engine)
        try:
            for threshold in (None, CHOSEN, 1):
                fields = {"max_tokens": 6, "extra_body": {} if threshold is None else {"exit_threshold": threshold}}
                depths[threshold] = [server.chat(row["question"], **fields).choices[0].exit_depths for row in ROWS]
        finally:
            server.stop()

    depths = {}
    monkeypatch.setattr("loopserve.server.lifecycle.run", served_depths)  # the real one takes over the process
    loopserve(f"serve {tuned} --port 0 {engine}")
    assert depths[None] == depths[CHOSEN] != depths[1]
    assert {depth for answer in depths[1] for depth in answer} == {3}
