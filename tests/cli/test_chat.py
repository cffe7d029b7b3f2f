"""`loopserve chat`."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import loopserve
from loopserve.cli.answer_view import AnswerView


def demo_with_template(folder: Path, template: str | None) -> Path:
    model = shutil.copytree(Path(loopserve.__file__).parent / "demo", folder / "model")
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return model


def answers(out: str) -> list[str]:
    lines = out.splitlines()
    return [lines[at + 1] for at, line in enumerate(lines[:-1]) if line.startswith("> ")]


def test_a_turn_sees_the_system_message_and_earlier_answers(run, tmp_path):
    # The question adds the new message to the one before it.
    model = demo_with_template(tmp_path, "{{ messages[-2].content }}+{{ messages[-1].content }}=")
    status, out, _ = run("chat", "--model", model, "--system", "100", stdin="20\n\n3\n/clear\n45\n")
    assert status == 0
    assert answers(out) == ["120", "123", "(the conversation is forgotten)", "145"]


def test_a_piped_turn_keeps_its_spaces_and_loses_what_windows_adds(run):
    assert ">  12+34 " in run("chat", "--max-tokens", 1, stdin="\ufeff 12+34 \r\n").out.splitlines()


def test_a_refused_turn_is_left_out_and_the_chat_goes_on(run, tmp_path):
    model = demo_with_template(tmp_path, "{{ messages | map(attribute='content') | join('+') }}=")
    status, out, err = run("chat", "-m", model, "--max-model-len", 64, "--max-tokens", 8, stdin=f"{'1' * 99}\n12+34\n")
    assert status == 0
    assert len(err.splitlines()) == 1
    assert "This turn is left out" in err
    assert answers(out)[-1] == "46"


def test_a_byte_that_is_not_text_costs_one_turn(run):
    status, out, err = run("chat", stdin="1+\udcff\n12+34\n")
    assert (status, answers(out)[-1]) == (0, "46")
    assert "not valid Unicode" in err


def test_a_model_without_a_template_is_refused_at_once(run, tmp_path):
    status, out, err = run("chat", "--model", demo_with_template(tmp_path, None))
    assert (status, out) == (1, "")
    assert "no chat template" in err


@pytest.mark.parametrize(("number", "status", "later"), [(signal.SIGINT, 0, ["46"]), (signal.SIGTERM, 130, [])])
def test_ctrl_c_stops_one_answer_and_sigterm_the_chat(run, monkeypatch, number, status, later):
    update = AnswerView.update

    def update_then_signal(view, sample):
        update(view, sample)
        if sample.text == "245":
            signal.raise_signal(number)

    monkeypatch.setattr(AnswerView, "update", update_then_signal)
    result = run("chat", stdin="96 + 149 - 30\n12 + 34\n")
    assert result.status == status
    assert answers(result.out) == ["245", *later]
    assert result.out.count("(stopped; ") == 1


def test_flags_that_a_chat_cannot_honour_are_refused(run):
    status, _, err = run("chat", "--n", 2)
    assert status == 2
    assert "No such option" in err
