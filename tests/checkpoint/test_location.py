from pathlib import Path

import pytest

from loopserve.checkpoint import TensorFiles, locate, read_config
from loopserve.errors import CheckpointError


@pytest.fixture(autouse=True)
def in_an_empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_demo_is_the_bundled_model_even_beside_a_folder_of_that_name(tmp_path):
    (tmp_path / "demo").mkdir()
    assert read_config(locate("demo"))["model_type"] == "ouro"
    assert "model.norm.weight" in TensorFiles(locate("demo")).shapes
    assert locate("./demo") == locate(Path("demo")) == tmp_path / "demo"


@pytest.mark.parametrize("name", ["owner/model", "owner/model/", "~/owner/model"])
def test_a_folder_wins_over_a_hub_id_and_is_shown_to_accept(tmp_path, name):
    (tmp_path / "owner/model").mkdir(parents=True)
    seen = []
    assert [locate(name, accept=lambda folder, _: seen.append(folder))] == seen == [tmp_path / "owner/model"]


@pytest.mark.parametrize("name", ["./absent", "../absent", "~/absent", "a/b/c", "my model", Path("owner/model")])
def test_a_missing_path_is_refused(name):
    with pytest.raises(CheckpointError, match=r"does not exist\. Pass a folder"):
        locate(name)


def test_a_file_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match=r"is a file\. Pass a folder"):
        locate("model.safetensors")


@pytest.mark.parametrize("model", ["", None, 7])
def test_a_model_must_have_a_name(model):
    with pytest.raises(CheckpointError, match="model must be"):
        locate(model)


def test_a_revision_of_a_folder_is_not_ignored(tmp_path):
    with pytest.raises(CheckpointError, match="only to a Hub id"):
        locate(tmp_path, revision="v2")
