"""Which kernels a card gets."""

from types import SimpleNamespace

import pytest
import torch

from loopserve import ConfigError
from tests.ops.cards import CARDS

launch = pytest.importorskip("loopserve.ops.triton.launch")


@pytest.fixture
def info_of(monkeypatch, choose_kernels):
    def info(capability, chosen="", has_nvrtc=True):
        card, (major, minor) = CARDS[capability], divmod(capability, 10)
        sizes = {"multi_processor_count": card.multiprocessors, "shared_memory_per_block_optin": card.shared_bytes}
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major, minor=minor, **sizes)
        )
        monkeypatch.setattr(launch.build, "available", lambda _: has_nvrtc)
        choose_kernels(chosen)
        return launch.gpu_info(torch.device("cuda", 0))

    return info


def test_only_hopper_gets_hoppers_kernels(info_of):
    assert {capability: info_of(capability) for capability in CARDS} == CARDS
    assert [info_of(capability).kernels for capability in (89, 90, 120)] == [
        "portable",
        "Hopper's",
        "portable with PDL",
    ]


def test_hopper_stands_in_for_smaller_cards(info_of):
    assert info_of(90, "portable") == CARDS[89]._replace(multiprocessors=132, architecture="90")
    assert info_of(90, "portable-pdl") == CARDS[120]._replace(multiprocessors=132, architecture="90")


def test_a_card_that_nvrtc_does_not_know_gets_tritons_kernels(info_of):
    with pytest.warns(UserWarning, match="sm_121"):
        assert info_of(121, has_nvrtc=False).kernels == "Triton's"


@pytest.mark.parametrize(("chosen", "cause"), [("fast", "got 'fast'"), ("portable-pdl", "this is sm_89")])
def test_a_choice_that_cannot_be_had_is_refused(info_of, chosen, cause):
    with pytest.raises(ConfigError, match=cause):
        info_of(89, chosen)
