"""Slabs of registered host memory, with a stand-in for the driver and on a GPU."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from loopserve import DeviceMemoryError
from loopserve.worker import pinning, platform

SIZE = 2**16


@pytest.fixture
def card(monkeypatch):
    """A `CudaPlatform` whose driver registers up to `room` slabs."""
    card = object.__new__(platform.CudaPlatform)
    card.device, card.room, card.registered = None, 3, set()
    card.host_buffer = lambda shape, dtype: torch.empty(shape, dtype=dtype)

    def register(address, size, _):
        if len(card.registered) == card.room:
            raise RuntimeError("not supported")
        card.registered.add(address)

    def unregister(address):
        assert ctypes.string_at(address, 1) == b"\7"  # it is still mapped
        card.registered.remove(address)

    driver = SimpleNamespace(cuMemHostRegister=register, cuMemHostUnregister=unregister, CU_MEMHOSTREGISTER_PORTABLE=1)
    monkeypatch.setattr(pinning, "driver", driver)
    monkeypatch.setattr(pinning, "call", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return card


@pytest.mark.parametrize("room", [0, 2, 3])
def test_slabs_stay_registered_while_a_view_lives_and_refused_ones_come_from_pytorch(card, room):
    card.room = room
    with torch.inference_mode():
        views = [slab.fill_(7)[:8] for slab in card.host_slabs(3, SIZE)]
    assert [view.untyped_storage().nbytes() for view in views] == [SIZE] * 3
    assert card.registered == {view.data_ptr() for view in views[:room]}
    views.clear()
    assert not card.registered


def test_more_than_the_host_has_is_refused_before_any_is_taken(card, monkeypatch):
    monkeypatch.setattr(platform, "available_host_memory", lambda: 3 * SIZE - 1)
    with pytest.raises(DeviceMemoryError, match="the host lacks"):
        next(card.host_slabs(3, SIZE))
    assert not card.registered


@pytest.mark.gpu
def test_a_gpu_copies_through_registered_slabs():
    device = torch.device("cuda", torch.cuda.current_device())
    sent = torch.randint(256, (2**22,), dtype=torch.uint8, device=device)
    for _ in range(2):  # the second round may get the addresses of the first
        slabs = list(pinning.registered_slabs(4, len(sent), device))
        assert [slab.is_pinned() for slab in slabs] == [True] * 4
        assert slabs[-1].copy_(sent, non_blocking=True).to(device, non_blocking=True).equal(sent)
        slabs.clear()
