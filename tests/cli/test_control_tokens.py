"""`--allow-control-tokens`."""

import json

import pytest

from loopserve.engine.input_processor import InputProcessor

TYPED = "<|reserved_0|>"
MESSAGES = [{"role": "user", "content": TYPED}]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    ("command", "stdin"),
    [
        (["chat"], TYPED),
        (["generate", "--chat", TYPED], ""),
        (["generate", "-i"], {"messages": MESSAGES}),
        (["generate", "-i"], {"custom_id": "a", "body": {"messages": MESSAGES}}),
    ],
)
def test_the_flag_decides_what_the_model_reads(run, monkeypatch, tmp_path, command, stdin, allowed):
    process, requests = InputProcessor.process, []

    def record(*arguments, **options):
        requests.append(process(*arguments, **options))
        return requests[-1]

    monkeypatch.setattr(InputProcessor, "process", record)
    if isinstance(stdin, dict):
        (tmp_path / "rows.jsonl").write_text(json.dumps(stdin))
        command, stdin = [*command, tmp_path / "rows.jsonl"], ""
    flags = ["--allow-control-tokens"] if allowed else []
    assert run(*command, "--max-tokens", 1, *flags, stdin=stdin).status == 0
    assert requests[-1].group.prompt.tolist() == ([257, ord("=")] if allowed else list(f"{TYPED}=".encode()))
