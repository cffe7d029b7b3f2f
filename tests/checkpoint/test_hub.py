import json
import threading

import pytest
from huggingface_hub import constants

from loopserve.bench.floor import Ceilings
from loopserve.bench.suites import prepared
from loopserve.checkpoint import locate, read_config
from loopserve.checkpoint.location import base_folder
from loopserve.errors import CheckpointError
from tests.checkpoint.fake_hub import REPO, FakeHub

INDEX = "model.safetensors.index.json"
SMALL = {"config.json": b"{}", "tokenizer.json": b"tokens", "chat_template.jinja": b"chat"}
SINGLE = {"model.safetensors": b"weights"}
SHARDED = {
    INDEX: json.dumps({"weight_map": {"a": "one.safetensors", "b": "two[2].safetensors"}}).encode(),
    "one.safetensors": b"one",
    "two[2].safetensors": b"two",
}
UNWANTED = {"modeling.py": b"code", "pytorch_model.bin": b"pickle", "old/model.safetensors": b"old"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.publish(SMALL | SINGLE)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def take_down(hub):
    hub.shutdown()
    hub.server_close()


def refusal(model=REPO, **options):
    with pytest.raises(CheckpointError) as caught:
        locate(model, **options)
    message = str(caught.value)
    assert model in message and "pass the path of the folder" in message and "\n" not in message
    return message


@pytest.mark.parametrize(
    ("weights", "spare"),
    [
        (SINGLE, {"consolidated.safetensors": b"spare"}),
        (SHARDED, {"consolidated.safetensors": b"spare"}),
        ({"weights.safetensors": b"lone"}, {}),
        (SINGLE | {"hf_quant_config.json": b"formats"}, {}),
    ],
)
def test_only_the_needed_files_are_fetched_and_only_once(hub, capsys, weights, spare):
    wanted = SMALL | weights
    hub.publish(wanted | spare | UNWANTED)
    folder = locate(REPO)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert f"Downloading the weights of {REPO}" in capsys.readouterr().err
    assert locate(REPO) == folder
    assert sorted(hub.downloads) == sorted(wanted)
    assert capsys.readouterr() == ("", "")


def test_accept_can_refuse_before_the_weights_are_fetched(hub):
    def refuse(folder, base):
        raise CheckpointError((folder / "config.json").read_text())

    with pytest.raises(CheckpointError, match=r"^\{\}$"):
        locate(REPO, accept=refuse)
    locate(REPO, weights=False)
    assert sorted(hub.downloads) == sorted(SMALL)


def test_weights_come_from_the_same_commit_as_the_config(hub):
    folder = locate(REPO, accept=lambda *_: hub.publish(SMALL | {"model.safetensors": b"newer"}))
    assert (folder / "model.safetensors").read_bytes() == b"weights"


def test_revisions(hub):
    hub.publish(SMALL | {"model.safetensors": b"second"}, ref="v2")
    assert (locate(REPO, revision="v2") / "model.safetensors").read_bytes() == b"second"
    assert "no revision 'v3'" in refusal(revision="v3")


@pytest.mark.parametrize("weights", [SINGLE, SHARDED])
def test_a_cached_model_needs_no_hub(hub, monkeypatch, weights):
    hub.publish(SMALL | weights)
    folder = locate(REPO)
    seen = []
    hub.refusal = ("", 503, "")
    assert locate(REPO, accept=lambda folder, _: seen.append(folder)) == folder
    take_down(hub)
    assert locate(REPO, accept=lambda folder, _: seen.append(folder)) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO, accept=lambda folder, _: seen.append(folder)) == folder
    assert seen == [folder] * 3


def test_a_cached_copy_needs_no_optional_file(hub, monkeypatch):
    optional = dict.fromkeys(["special_tokens_map.json", "added_tokens.json", "generation_config.json"], b"{}")
    hub.publish(SMALL | SINGLE | optional)
    folder = locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in optional:
        (folder / name).unlink()
    assert locate(REPO) == folder
    (folder / "config.json").unlink()
    assert "HF_HUB_OFFLINE" in refusal()


def test_merges_are_fetched_only_in_place_of_a_tokenizer_json(hub):
    older = {"vocab.json": b"{}", "merges.txt": b"a b"}
    hub.publish(SMALL | SINGLE | older)
    assert not (locate(REPO) / "merges.txt").exists()
    hub.publish({"config.json": b"{}"} | SINGLE | older)
    assert (locate(REPO) / "merges.txt").exists()


def test_an_adapter_and_its_base_may_both_be_on_the_hub(hub, monkeypatch):
    hub.publish({"config.json": b'{"base": true}'} | SINGLE, ref="base")
    settings = json.dumps({"base_model_name_or_path": REPO, "revision": "base"}).encode()
    hub.publish({"adapter_config.json": settings, "adapter_model.safetensors": b"adapter"})
    folder = locate(REPO)
    assert {"adapter_model.safetensors", "model.safetensors"} <= set(hub.downloads)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == folder
    assert read_config(folder) == {"base": True}


def test_an_adapters_base_goes_to_the_download_dir(hub, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": REPO}))
    locate(tmp_path, accept=lambda folder, base: read_config(folder, None, base), download_dir=tmp_path / "elsewhere")
    assert list((tmp_path / "elsewhere").rglob("model.safetensors")) and not (tmp_path / "cache").exists()


def test_an_adapter_on_the_hub_goes_on_its_base_and_not_on_the_whole_model_beside_it(hub, tmp_path):
    settings = json.dumps({"base_model_name_or_path": str(tmp_path)}).encode()
    hub.publish(SMALL | SINGLE | {"adapter_config.json": settings, "adapter_model.safetensors": b"adapter"})
    assert base_folder(locate(REPO)) == tmp_path
    assert "adapter_model.safetensors" in hub.downloads and "model.safetensors" not in hub.downloads


def test_a_sentencepiece_model_is_fetched_only_if_it_is_needed(hub):
    hub.publish(SMALL | SINGLE | {"tokenizer.model": b"pieces"})
    assert not (locate(REPO) / "tokenizer.model").exists()
    hub.publish({"config.json": b"{}", "tokenizer.model": b"pieces"} | SINGLE)
    assert (locate(REPO) / "tokenizer.model").exists()


@pytest.mark.parametrize("weights", [SINGLE, SHARDED])
def test_a_half_cached_model_does_not_pass_for_whole(hub, monkeypatch, weights):
    hub.publish(SMALL | weights)
    folder = locate(REPO, weights=False)
    take_down(hub)
    assert locate(REPO, weights=False) == folder
    assert "cannot be reached" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()


@pytest.mark.parametrize(
    ("where", "status", "code", "message"),
    [
        ("", 401, "RepoNotFound", "did not find it (HTTP 401)"),
        ("", 403, "", "refused access to it (HTTP 403)"),
        ("", 404, "", "did not find it (HTTP 404)"),
        ("", 503, "", "answered HTTP 503"),
        ("/resolve/", 401, "GatedRepo", "is gated"),
        ("/model.safetensors", 403, "", "refused access to it (HTTP 403)"),
    ],
)
def test_a_refusal_names_its_cause(hub, where, status, code, message):
    hub.refusal = (where, status, code)
    assert message in refusal()


def test_a_mistyped_folder_is_recognisable(hub):
    assert refusal("checkpoints/step-10").startswith("checkpoints/step-10 is not a local folder")


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_hub(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert "cannot be saved" in refusal()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SINGLE, "has no config.json"),
        (SMALL | UNWANTED, "pytorch_model.bin is not loaded"),
        (SMALL | {INDEX: SHARDED[INDEX], "one.safetensors": b"one"}, r"lacks two\[2\].safetensors"),
        (SMALL | UNWANTED | {INDEX: b'{"weight_map": {"a": "modeling.py"}}'}, "not a safetensors file"),
    ],
)
def test_an_unusable_repository_costs_no_large_download(hub, files, message):
    hub.publish(files)
    with pytest.raises(CheckpointError, match=message):
        locate(REPO)
    assert set(hub.downloads) <= {*SMALL, INDEX}


def test_download_dir_takes_the_place_of_the_cache(hub, tmp_path, make_llm, monkeypatch):
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))
    hub.publish({path.name: path.read_bytes() for path in locate("demo").iterdir() if path.is_file()})
    assert make_llm(REPO, download_dir="own").engine.config.model == REPO
    with prepared({"model": REPO, "download_dir": "own", "device": "cpu"}, "cpu", [], [], 1) as (setup, _):
        assert setup.outline().shape == setup.blueprint().model.shape
    assert list((tmp_path / "own").rglob("model.safetensors")) and not list(tmp_path.glob("cache/models*"))
    take_down(hub)
    assert locate(REPO, download_dir=tmp_path / "own").is_relative_to(tmp_path / "own")


def test_a_mirror_that_lists_no_trees_serves(hub):
    hub.refusal = "/tree/", 404, ""
    assert {path.name for path in locate(REPO).iterdir()} == {*SMALL, *SINGLE}
