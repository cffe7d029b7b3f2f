"""What `generate` and `chat` take from a checkpoint, and what `--resume` remembers of it."""

import json
import shutil
from pathlib import Path

import pytest

import loopserve
from loopserve.batch import identity as identities
from loopserve.config import EngineConfig
from loopserve.engine import Engine
from tests.checkpoints import FIXTURES

RECOMMENDED = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.5}


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(Path(loopserve.__file__).parent / "demo", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED | {"do_sample": True}))
    return folder


@pytest.fixture
def settings(monkeypatch):
    """The temperature, top_k and repetition penalty of each request that reaches the engine."""
    seen, add = [], Engine.add_request

    def add_request(engine, request_id, prompt, params):
        seen.append(tuple(getattr(params, name) for name in RECOMMENDED))
        return add(engine, request_id, prompt, params)

    monkeypatch.setattr(Engine, "add_request", add_request)
    return seen


def test_a_row_comes_before_a_flag_and_a_flag_at_its_default_before_the_checkpoint(run, model, settings):
    pytest.importorskip("fastapi")
    rows = [{"prompt": "1"}, {"prompt": "1", "temperature": 1, "top_k": 2}, {"body": {"prompt": "1", "top_k": 3}}]
    flags = "-m", model, "--max-tokens", 1
    assert run("generate", "-i", "-", *flags, "--top-k", 0, stdin="\n".join(map(json.dumps, rows))).status == 0
    assert run("generate", "1", *flags, "--generation-config", "vllm").status == 0
    assert run("chat", *flags, "--temperature", 0, stdin="1\n").status == 0
    assert settings == [(0.7, 0, 1.5), (1, 2, 1.5), (0.7, 3, 1.5), (0, 0, 1), (0, 5, 1.5)]


def test_a_job_is_resumed_only_under_the_settings_that_it_ran_with(run, model, tmp_path):
    arguments = "generate", "1+1=", "-m", model, "--max-tokens", 1, "-o", tmp_path / "out.jsonl", "--resume"
    assert run(*arguments).status == 0
    assert "--temperature changed" in run(*arguments, "--temperature", 0).err
    assert "--generation-config changed" in run(*arguments, "--generation-config", "vllm").err
    assert "nothing to resume" in run(*arguments, "--temperature", 0.7).err


def test_a_journal_of_format_1_goes_on_without_the_checkpoints_settings(run, model, settings, tmp_path):
    stored, target = FIXTURES / "journal-1", tmp_path / "out.jsonl"
    state, identity, rows = (stored / "unfinished.journal").read_text().split("\n", 2)
    identity = json.dumps(json.loads(identity) | identities.sampled_checkpoint_identity(EngineConfig(model=model)))
    (tmp_path / ".out.jsonl.journal").write_text("\n".join([state, identity, rows]))
    arguments = ["-i", stored / "in.jsonl", "-o", target, "--max-tokens", 12, "--keep-column", "gold", "--resume"]
    assert run("generate", *arguments, "-m", model).status == 0
    assert settings == [(0, 0, 1)] * 2 and target.read_bytes() == (stored / "whole.jsonl").read_bytes()
    assert "nothing to resume" in run("generate", *arguments, "-m", model, "--generation-config", "vllm").err


def test_format_1_keeps_the_digest_that_its_release_wrote():
    identity = identities.sampled_checkpoint_identity(EngineConfig(model=FIXTURES / "ouro-random"))
    assert identity == {"--model": "d602af393534e7aa03f0aecf9c865136fc37327f1a418466786ed24ded88e829"}


def identity_of(folder: Path) -> dict:
    return identities.checkpoint_identity(EngineConfig(model=folder))


def test_any_byte_of_an_adapter_or_its_base_changes_the_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(identities, "_PART_BYTES", 8)
    monkeypatch.setattr(identities, "_READ_BYTES", 4)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    names = ("model.safetensors", "config.json", "generation_config.json", "tokenizer_config.json", "vocab.json")
    names += ("merges.txt", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja")
    paths = [*(base / name for name in names), adapter / "adapter_model.safetensors"]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"{}" + b" " * 17)
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    original = identity_of(adapter)
    for path in paths:
        for at in range(2, 19):
            path.write_bytes(b"{}" + b" " * (at - 2) + b"\n" + b" " * (18 - at))
            assert identity_of(adapter) != original, (path, at)
        path.write_bytes(b"{}" + b" " * 17)
    (base / "README.md").write_text("Not loaded.")
    assert identity_of(shutil.copytree(adapter, tmp_path / "copy")) == original


def test_a_hub_commit_stands_for_weights_that_are_not_downloaded_yet(tmp_path):
    first, second = (tmp_path / "models--a--b" / "snapshots" / commit for commit in ("1" * 40, "2" * 40))
    for folder in (first, second):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text("{}")
    before = identity_of(first)
    (tmp_path / "blob").write_text("weights")
    (first / "model.safetensors").symlink_to(tmp_path / "blob")
    assert identity_of(first) == before and before["--revision"] == first.name
    assert identity_of(second)["--model"] != before["--model"]
