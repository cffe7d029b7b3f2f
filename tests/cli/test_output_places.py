"""Results that go to a pipe, a descriptor or a folder that takes no new files."""

import errno
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from loopserve.batch import result_file
from loopserve.batch.journal import open_journal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")


@pytest.fixture
def make_read_only(monkeypatch, tmp_path):
    """Refuses to make or rename files, as a folder of mode 555 does for everyone but root."""
    real_open = os.open

    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    def open_existing(path, *more, **options):
        if Path(path).parent == tmp_path and not os.path.lexists(path):
            refuse()
        return real_open(path, *more, **options)

    return lambda: (monkeypatch.setattr(os, "open", open_existing), monkeypatch.setattr(os, "rename", refuse))


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def test_every_earlier_file_is_set_aside_and_a_private_one_stays_private(run, tmp_path):
    target, link = tmp_path / "out.jsonl", tmp_path / "link.jsonl"
    target.touch(0o600)
    target.write_text("mine")
    link.symlink_to(target)
    assert f"set aside as {tmp_path / 'out.previous.jsonl'}" in run("generate", "12+34=", "-o", target).err
    run("generate", "1+1=", "-o", link)
    assert (tmp_path / "out.previous.jsonl").read_text() == "mine"
    assert [json.loads(path.read_text())["text"] for path in (tmp_path / "out.previous-2.jsonl", link)] == ["46", "2"]
    assert link.is_symlink() and {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_an_open_descriptor_is_appended_to(run, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as file:
        assert run("generate", "12+34=", "-o", f"/dev/fd/{file.fileno()}").status == 0
    earlier, result = log.read_text().splitlines()
    assert (earlier, json.loads(result)["text"], list(tmp_path.iterdir())) == ("earlier", "46", [log])


def test_a_read_only_folder_takes_results_only_in_an_empty_file(run, tmp_path, make_read_only):
    new, old = tmp_path / "new.jsonl", tmp_path / "old.jsonl"
    old.write_text("earlier")
    make_read_only()
    assert run("generate", "-m", "./absent", "-o", new) == (1, "", f"error: cannot write {new}: Permission denied\n")
    for flags in ([], ["--resume"]):
        assert run("generate", "12+34=", "-o", old, *flags).status == 1 and old.read_text() == "earlier"
    old.write_text("")
    status, _, err = run("generate", "12+34=", "-o", old)
    assert (status, "cannot be resumed" in err, json.loads(old.read_text())["text"]) == (0, True, "46")
    assert list(tmp_path.iterdir()) == [old]


def test_an_unfinished_file_that_cannot_be_set_aside_is_kept(run, tmp_path, make_read_only):
    (target := tmp_path / "out.jsonl").write_text("")
    with open_journal(target, {}, resume=False) as journal:
        journal.start()
    target.write_text("half")
    make_read_only()
    status, _, err = run("generate", "12+34=", "-o", target)
    assert (status, "cannot be set aside" in err, target.read_text()) == (1, True, "half")


def test_a_named_pipe_waits_for_its_reader_and_has_no_journal(run, pipe, monkeypatch):
    reads = []
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(result_file, "note", lambda _: reads.append(pool.submit(pipe.read_text)))
        assert run("generate", "12+34=", "1+1=", "-o", pipe).status == 0
    (read,) = reads
    assert [json.loads(line)["text"] for line in read.result().splitlines()] == ["46", "2"]
    assert "regular file" in run("generate", "-o", pipe, "--resume").err
    assert list(pipe.parent.iterdir()) == [pipe] and pipe.is_fifo()


def test_ctrl_c_ends_the_wait_for_a_reader(run, pipe, monkeypatch):
    monkeypatch.setattr(result_file, "note", lambda _: signal.raise_signal(signal.SIGINT))
    assert run("generate", "-o", pipe).status == 130


def test_dev_stdout_may_be_a_socket(run):
    """That is what systemd and Node.js give a program."""
    ours, theirs = socket.socketpair()
    with ours, theirs, os.fdopen(os.dup(1), "wb") as before:
        os.dup2(theirs.fileno(), 1)
        try:
            status = run("generate", "12+34=", "-o", "/dev/stdout").status
        finally:
            os.dup2(before.fileno(), 1)
        assert status == 0 and json.loads(ours.recv(4096))["text"] == "46"
