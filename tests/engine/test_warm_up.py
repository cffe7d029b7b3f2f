"""The abridged model that compiles and loads the kernels must call the operations just as the whole one does."""

from dataclasses import fields, is_dataclass

import pytest
import torch

from loopserve.bench.shapes import SHAPES
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.ops.state import Phase
from loopserve.worker.forward import _Mixer, _Rank
from loopserve.worker.warm_up import abridged


def outline(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if is_dataclass(value):
        return outline(tuple(getattr(value, field.name) for field in fields(value)))
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    return value if isinstance(value, float | str | None) else type(value)  # the integers are indexes of layers


class Anything:
    def __getattr__(self, _):
        return self

    def __getitem__(self, _):
        return self

    def __call__(self, *_):
        return self

    def without_unread_rows(self):
        return ReadRows()


class ReadRows(Anything):
    """Its count of rows lies elsewhere, and Triton specialises on the alignment of an address."""


def calls_by_stage(spec):
    class Recorder:
        def __getattr__(self, name):
            return lambda *arguments: calls.append((name, outline(arguments)))

    state, stages = Anything(), []
    for stage in spec.stages:
        calls = []
        metadata = {type(block.branch): (state, None) for block in stage.blocks}
        last = (_Mixer if spec.mixes_residuals else _Rank)(Recorder(), spec, state, metadata, None).run_blocks(
            stage, None
        )
        stages.append((calls, outline(last)))
    return stages


@pytest.mark.parametrize("shape", SHAPES)
def test_the_abridged_model_makes_every_kind_of_call(shape):
    spec = model_from_config(SHAPES[shape]).build(WeightMap(on_meta, torch.bfloat16))
    for (calls, last), (whole, whole_last) in zip(calls_by_stage(abridged(spec)), calls_by_stage(spec), strict=True):
        assert (set(calls), last) == (set(whole), whole_last)


def test_two_of_many_equal_layers_are_enough():
    spec = model_from_config(SHAPES["ouro-1.4b"]).build(WeightMap(on_meta, torch.bfloat16))
    (core,) = abridged(spec).stages_in(Phase.CORE)
    assert (len(core.blocks), len(spec.blocks)) == (4, 48)
