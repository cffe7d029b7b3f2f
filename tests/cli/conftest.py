"""Runs the command in this process, on the real engine."""

import io
import sys
from functools import cache
from typing import NamedTuple

import pytest
import typer

from loopserve.cli import main

# Typer builds the parser of every command on each call, which takes longer than most tests' own work.
built_once = cache(typer.main.get_command)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(typer.main, "get_command", built_once)

    def run(command: str, *arguments: object, stdin: str = "") -> Result:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode(errors="surrogateescape")), "utf-8"))
        with pytest.raises(SystemExit) as ended:
            main([command, "--device", "cpu", *map(str, arguments)])
        return Result(ended.value.code, *capsys.readouterr())

    return run
