"""Families from other packages: how they are found, and which checkpoints they get."""

import shutil
import sys

import pytest
import torch

from loopserve import CheckpointError, SamplingParams
from loopserve.config import EngineConfig
from loopserve.models.loading import outline
from tests.checkpoints import edit_config, edit_tensors
from tests.driving import assert_same
from tests.families import announce

LLAMA = "from loopserve.models.llama import Llama\nclass Mine(Llama): ...\n"
WITH_OFFSET = """
from loopserve.models.llama import Llama

class Mine(Llama):
    def build(self, weights):
        weights.tensor("model.offset", 3)
        return super().build(weights)
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch, tiny_llama):
    """Installs a package with one family, and returns a Llama's checkpoint with the `model_type` of that name."""

    def install(source, name="mine"):
        (tmp_path / "my_family.py").write_text(source)
        announce(tmp_path, {name: "my_family:Mine"})
        monkeypatch.syspath_prepend(tmp_path)
        edit_config(folder := shutil.copytree(tiny_llama, tmp_path / "model"), model_type=name.partition(".")[0])
        return folder

    yield install
    sys.modules.pop("my_family", None)


def family_of(llm):
    return type(llm.engine.worker.model).__name__


def test_another_package_adds_a_family(plug_in, make_llm, tiny_llama):
    llm = make_llm(plug_in(LLAMA))
    assert family_of(llm) == "Mine"
    params = SamplingParams(temperature=0, max_tokens=6)
    assert_same(llm.generate("Hello", params)[0], make_llm(tiny_llama).generate("Hello", params)[0])


@pytest.mark.parametrize(("source", "cause"), [("1 / 0", "failed to load: ZeroDivision"), ("Mine = 3", "subclass")])
def test_a_broken_plug_in_is_named(plug_in, make_llm, source, cause):
    with pytest.raises(CheckpointError, match=f"my_family:Mine .*{cause}"):
        make_llm(plug_in(source))


@pytest.mark.parametrize("name", ["llama", "llama.mine"])
def test_no_plug_in_is_imported_for_what_a_built_in_family_takes(plug_in, make_llm, name):
    assert family_of(make_llm(plug_in(LLAMA, name))) == "Llama"
    assert "my_family" not in sys.modules


def test_a_variant_can_be_asked_for_by_name(plug_in, make_llm):
    assert family_of(make_llm(plug_in(LLAMA, "llama.mine"), hf_overrides={"model_type": "llama.mine"})) == "Mine"


def test_a_variant_gets_the_tensors_that_the_built_in_family_refuses(plug_in, make_llm):
    folder = plug_in(WITH_OFFSET, "llama.mine")
    edit_tensors(folder, lambda old: old | {"model.offset": torch.ones(3)})
    assert family_of(make_llm(folder)) == type(outline(EngineConfig(model=folder))).__name__ == "Mine"
    assert type(outline(EngineConfig(model=folder, load_format="dummy"))).__name__ == "Llama"


def test_a_refusal_gives_each_familys_reason_once(plug_in, make_llm):
    folder = plug_in(WITH_OFFSET, "llama.mine")
    edit_tensors(folder, lambda old: old | {"model.offset": torch.ones(4)})
    with pytest.raises(CheckpointError, match=r"is no part of.*\nThe plug-in llama.mine refuses it: .*shape \[4\]"):
        make_llm(folder)
    with pytest.raises(CheckpointError, match=r"^hidden_act='gelu' in config.json is not supported$"):
        make_llm(folder, hf_overrides={"hidden_act": "gelu"})
