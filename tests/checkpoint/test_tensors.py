import json

import pytest
import torch
from safetensors.torch import save_file

from loopserve.checkpoint import TensorFiles
from loopserve.errors import CheckpointError

INDEX = "model.safetensors.index.json"
TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16), "c": torch.tensor(7)}
SHARDS = {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": TENSORS["a"]}, tmp_path / "one.safetensors")
    save_file({"a": torch.zeros(1), "b": TENSORS["b"], "c": TENSORS["c"]}, tmp_path / "two.safetensors")
    write_index(tmp_path, SHARDS)
    return tmp_path


def assert_holds_the_tensors(folder):
    files = TensorFiles(folder)
    assert files.shapes == {"a": (2, 3), "b": (4,), "c": ()}
    assert files.dtypes == {"a": "F32", "b": "BF16", "c": "I64"}
    read = list(files.read())
    assert len(read) == 3
    torch.testing.assert_close(dict(read), TENSORS, rtol=0, atol=0)


def test_the_index_says_which_shard_a_tensor_comes_from(sharded):
    assert_holds_the_tensors(sharded)


def test_a_lone_file_may_have_any_name(tmp_path):
    save_file(TENSORS, tmp_path / "weights.safetensors")
    (tmp_path / "._weights.safetensors").write_bytes(b"left by macOS")
    (tmp_path / "training_args.bin").touch()
    assert_holds_the_tensors(tmp_path)


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    write_index(tmp_path, SHARDS)
    assert_holds_the_tensors(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated or corrupt"),
        (lambda data: data[:20], "truncated or corrupt"),
        (lambda data: b"", "truncated or corrupt"),
        (lambda data: data + b"x", "truncated or corrupt"),
        (lambda data: data.replace(b"[4]", b"[5]"), "truncated or corrupt"),
        (lambda data: b"<html>Not found</html>", "truncated or corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named_before_anything_is_read(sharded, damage, message):
    path = sharded / "two.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"two.safetensors is {message}"):
        TensorFiles(sharded)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({**SHARDS, "d": "three.safetensors"}, "three.safetensors is missing"),
        ({**SHARDS, "d": "one.safetensors"}, "one.safetensors lacks the tensor d"),
        ({"a": "../one.safetensors"}, "not a safetensors file in its folder"),
        ({"a": "..\\one.safetensors"}, "not a safetensors file in its folder"),
        ({"a": "/absent/one.safetensors"}, "not a safetensors file in its folder"),
        ({"a": "pytorch_model.bin"}, "not a safetensors file in its folder"),
        ({"a": 1}, "not a safetensors file in its folder"),
        ({}, "no weight_map"),
        (["one.safetensors"], "no weight_map"),
    ],
)
def test_a_wrong_index_is_refused(sharded, weight_map, message):
    write_index(sharded, weight_map)
    with pytest.raises(CheckpointError, match=message):
        TensorFiles(sharded)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no weights"),
        (["pytorch_model.bin"], "pytorch_model.bin is not loaded because a pickle"),
        (["a.safetensors", "b.safetensors"], f"but no {INDEX}"),
        (["model-00001-of-00002.safetensors"], f"model-00001-of-00002.safetensors.*no {INDEX}"),
    ],
)
def test_a_folder_without_usable_weights_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=message):
        TensorFiles(tmp_path)


def test_a_file_replaced_after_the_check_is_noticed(sharded):
    files = TensorFiles(sharded)
    save_file({"a": torch.zeros(5)}, sharded / "one.safetensors")
    with pytest.raises(CheckpointError, match="changed while"):
        list(files.read())


def test_progress_suits_the_size_and_the_terminal(sharded, capsys, monkeypatch):
    def shown(wanted):
        list(TensorFiles(sharded).read(progress=wanted))
        out, err = capsys.readouterr()
        assert out == ""
        return err

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert shown(True) == ""
    monkeypatch.setattr("loopserve.checkpoint.tensors.WORTH_SHOWING", 1)
    assert shown(False) == ""
    line = shown(True)
    assert line.startswith("Loading weights (") and line.count("\n") == 1 and "\x1b" not in line
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    bar = shown(True)
    assert "Loading weights" in bar and "\x1b" in bar
