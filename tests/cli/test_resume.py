"""A job that is cut short loses no finished prompt, and `--resume` ends with the file of an unbroken run."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import loopserve
from loopserve.batch.journal import Journal, open_journal
from loopserve.engine import Engine
from tests.checkpoints import FIXTURES

SUMS = ["96+149-30=", "1+1=", "12+34=", "5+6="]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("\n".join(SUMS))
    return path


@pytest.fixture
def submitted(monkeypatch):
    prompts, add = [], Engine.add_request
    monkeypatch.setattr(Engine, "add_request", lambda *given: prompts.append(given[2]) or add(*given))
    return prompts


@pytest.fixture
def run_out_of_space(run, monkeypatch):
    """Runs a job whose disk fills in the middle of the third prompt to finish."""

    def run_out_of_space(*arguments):
        added, add = [], Journal.add

        def add_two(journal, row):
            if len(added) == 2:
                journal._write(json.dumps(row).encode()[:20])
                raise OSError(errno.ENOSPC, "No space left on device")
            added.append(row)
            add(journal, row)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", add_two)
            assert run("generate", *arguments).status == 1
        return [SUMS[row.row] for row in added]

    return run_out_of_space


@pytest.mark.parametrize(
    ("name", "flags"), [("out.jsonl", ["--n", 2, "--temperature", 1, "--seed", 3]), ("out.csv", [])]
)
def test_a_resumed_job_runs_the_rest_and_ends_as_an_unbroken_one(
    run, run_out_of_space, source, submitted, tmp_path, name, flags
):
    whole, target = tmp_path / f"whole-{name}", tmp_path / name
    arguments = ["-i", source, "--max-tokens", 12, *flags, "--resume"]
    assert run("generate", *arguments, "-o", whole).status == 0
    done = run_out_of_space(*arguments, "-o", target)
    target.write_bytes(target.read_bytes()[:-7])
    submitted.clear()
    status, _, err = run("generate", *arguments, "-o", target, "--max-num-seqs", 2)
    assert (status, "2 of 4 prompts are done" in err) == (0, True)
    assert submitted == [prompt for prompt in SUMS if prompt not in done]
    assert "nothing to resume" in run("generate", *arguments, "-o", target).err
    assert target.read_bytes() == whole.read_bytes()
    assert len((tmp_path / f".{name}.journal").read_bytes().splitlines()) == 2


def test_a_kill_keeps_prompts_that_wait_behind_a_slow_one(run, tmp_path, submitted, monkeypatch):
    source, target, journal = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    rows = [{"prompt": "1+1=", "sampling_params": {"ignore_eos": True, "max_tokens": 2000}}, {"prompt": "12+34="}]
    source.write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "loopserve", "generate", "--device", "cpu", "-i", source, "-o", target]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") == 3):
            time.sleep(0.01)
        process.kill()
    assert target.read_text() == ""
    monkeypatch.setattr(Engine, "step", lambda _: signal.raise_signal(signal.SIGINT) or [])
    assert run("generate", "-i", source, "-o", target, "--resume").status == 130
    assert submitted == ["1+1="]
    assert json.loads(target.read_text())["text"] == "46"


def test_another_job_is_refused_and_changes_nothing(run, run_out_of_space, source, tmp_path):
    target, other = tmp_path / "out.jsonl", tmp_path / "other.txt"
    model = shutil.copytree(Path(loopserve.__file__).parent / "demo", tmp_path / "model")
    other.write_text("\n".join(reversed(SUMS)))
    arguments = ["-i", source, "-o", target, "-m", model]
    run_out_of_space(*arguments)
    before = {path: path.read_bytes() for path in tmp_path.glob("*out*")}
    changes = ["--max-tokens", 9], ["--system", "x"], ["--dtype", "bfloat16"], ["--model", "demo"]
    for flags in (*changes, ["--allow-control-tokens"]):
        status, _, err = run("generate", *arguments, *flags, "--resume")
        assert (status, f"{flags[0]} changed" in err) == (1, True)
    assert "the input changed" in run("generate", *arguments, "-i", other, "--resume").err
    weights = model / "model.safetensors"
    weights.write_bytes(bytes(byte ^ 1 for byte in weights.read_bytes()))
    assert "--model changed" in run("generate", *arguments, "--resume").err
    assert {path: path.read_bytes() for path in tmp_path.glob("*out*")} == before


def test_a_new_run_sets_an_unfinished_file_aside(run, run_out_of_space, source, tmp_path):
    target, taken, aside = (tmp_path / f"out{part}.jsonl" for part in ("", ".unfinished", ".unfinished-2"))
    taken.write_text("mine")
    run_out_of_space("-i", source, "-o", target)
    before = target.read_bytes()
    assert f"set aside as {aside}" in run("generate", "-i", source, "-o", target).err
    assert (aside.read_bytes(), taken.read_text()) == (before, "mine")
    assert "2 of 4 prompts are done" in run("generate", "-i", source, "-o", aside, "--resume").err
    assert aside.read_bytes() == target.read_bytes()
    target.write_text("edited\n")
    assert "changed after its job had finished" in run("generate", "-i", source, "-o", target, "--resume").err


def test_a_journal_that_a_release_wrote_is_resumed(run, submitted, tmp_path):
    """The job was cut off in the journal's third prompt. `whole` is what the same release made of it unbroken."""
    stored, target, journal = FIXTURES / "journal-1", tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    arguments = ["-i", stored / "in.jsonl", "-o", target, "--max-tokens", 12, "--keep-column", "gold", "--resume"]
    shutil.copy(stored / "unfinished.journal", journal)
    status, _, err = run("generate", *arguments)
    assert (status, "2 of 4 prompts are done" in err, len(submitted)) == (0, True, 2)
    assert target.read_bytes() == (stored / "whole.jsonl").read_bytes()
    shutil.copy(stored / "whole.journal", journal)
    assert "nothing to resume" in run("generate", *arguments).err


def test_what_cannot_be_resumed_is_refused(run, source, tmp_path):
    target = tmp_path / "out.jsonl"
    target.write_text("mine")
    for flags, message in [([], "needs --output"), (["-o", "-"], "regular file"), (["-o", target], "is missing")]:
        status, _, err = run("generate", "-i", source, *flags, "--resume")
        assert (status, message in err) == (1, True)
    with open_journal(target, {}, resume=False):
        assert "another run is writing" in run("generate", "-i", source, "-o", target).err
    assert target.read_text() == "mine"
    assert set(tmp_path.iterdir()) == {source, target}


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdout")
def test_results_sent_to_dev_stdout_share_a_log_with_what_else_it_gets(tmp_path):
    command = [sys.executable, "-m", "loopserve", "generate", "--device", "cpu", "12+34=", "-o", "/dev/stdout"]
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"earlier\n")
        subprocess.run(command, stdout=log, stderr=log, check=True)
    earlier, result, summary, *_ = (tmp_path / "log").read_text().splitlines()
    assert (earlier, json.loads(result)["text"], summary) == ("earlier", "46", "Wrote 1 result to /dev/stdout")
