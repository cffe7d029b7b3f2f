"""The kernels of a mixture of experts."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from loopserve.layers.experts import ExpertLinear, Experts
from loopserve.ops import Residual, SoftCaps, reference
from loopserve.ops.triton.grouped_gemm import most_tiles, tile_height
from loopserve.planning.shapes import ExpertShape
from tests.ops.twins import DEVICE, DTYPES, FORMATS, MARKS, compare, in_bucket, junk_state, kernels, noise, same_bits

pytestmark = MARKS
SMALL = ExpertShape(count=5, top_k=2, size=20)
CAPS = SoftCaps(1.5, 4.0)


def with_rows(count, bucket, dtype=torch.float32, shape=SMALL, **sizes):
    state = in_bucket(junk_state(dtype, experts=shape, prefill_rows=bucket, **sizes), bucket)
    state.counts.computed.fill_(count)
    state.normed[:count] = noise(count, state.normed.shape[1], dtype=dtype)
    return state


def random_experts(state, stored="16 bits", caps=CAPS):
    count, size, width = len(state.experts.counts), state.experts.inner.shape[1], state.normed.shape[1]
    gate_up, down = (
        ExpertLinear(FORMATS[stored](noise(count * outputs, inputs, dtype=state.normed.dtype, scale=inputs**-0.5)))
        for outputs, inputs in ((2 * size, width), (width, size))
    )
    return Experts(noise(count, width, scale=width**-0.5), noise(count, scale=0.1), gate_up, down, 3.0, caps)


def output_of(layer, state, ops=kernels):
    layer.run(ops, state, None, layer.router)
    ops.export_branch(state, out := torch.zeros_like(state.residual))
    return out[: int(state.counts.computed)]


def chosen_experts(state):
    experts = torch.arange(len(state.experts.counts), device=DEVICE).repeat_interleave(state.experts.counts)
    return experts[state.experts.places[: int(state.counts.computed)]].tolist()


@pytest.mark.parametrize(("count", "bucket"), [(0, 4), (1, 1), (19, 32), (0, 64), (70, 128)])
def test_experts_match_their_twin(count, bucket):
    state = with_rows(count, bucket)
    compare(state, partial(random_experts(state).run, state=state, metadata=None, following=None))


@pytest.mark.parametrize(("count", "bucket"), [(11, 16), (130, 160)])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_router_keeps_float32s_precision_with_16_bit_inputs(count, bucket, dtype):
    """The width is more than one span, and ends inside the second."""
    state, router = with_rows(count, bucket, dtype, hidden_size=272), noise(5, 272, scale=0.06)
    reference.route_rows(state, router, None)
    wanted = state.experts.scores[:count].clone()
    compare(state, lambda ops: ops.route_rows(state, router, None))
    torch.testing.assert_close(state.experts.scores[:count], wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_each_format_matches_its_twin(stored, dtype):
    """An expert's 40 outputs do not start on a panel."""
    state = with_rows(3, 4, dtype)
    layer = random_experts(state, stored, caps=None if stored == "int8" else CAPS)
    compare(state, partial(layer.run, state=state, metadata=None, following=None))


@pytest.mark.gpu
@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "count", "bucket"), [(torch.float16, 3, 4), (torch.bfloat16, 0, 4), (torch.bfloat16, 122, 128)]
)
@pytest.mark.usefixtures("each_kernel")
def test_matrices_of_whole_panels_match_their_twin(stored, dtype, count, bucket):
    """These go to the CUDA GEMM. Neither matrix fills its last tile, and the second ends inside an atom."""
    state = with_rows(count, bucket, dtype, ExpertShape(count=3, top_k=2, size=72), hidden_size=576)
    layer = random_experts(state, stored, caps=None if stored == "int8" else CAPS)

    def run(ops):
        state.residual[:count] = output_of(layer, state, ops)

    compare(state, run, ignore={"branch"})  # at this width the kernels have several partial sums


@pytest.mark.parametrize("ops", [reference, kernels], ids=["twin", "kernels"])
def test_the_bias_decides_only_the_choice_and_equal_experts_go_by_index(ops):
    state = with_rows(2, 4)
    ops.route_rows(state, torch.zeros(5, 40, device=DEVICE), None)
    assert chosen_experts(state) == [[0, 1]] * 2
    ops.route_rows(state, torch.zeros(5, 40, device=DEVICE), torch.tensor([0, 0, 1, 1, 2.0], device=DEVICE))
    assert chosen_experts(state) == [[4, 2]] * 2
    assert state.experts.scores[:2].tolist() == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("ops", [reference, kernels], ids=["twin", "kernels"])
def test_rows_can_take_the_experts_in_turn_and_reads_are_counted(ops):
    state = with_rows(3, 4)
    ops.route_rows(state, torch.zeros(5, 40, device=DEVICE), None)
    state.experts.takes_turns.fill_(1)
    ops.route_rows(state, torch.zeros(5, 40, device=DEVICE), None)
    assert chosen_experts(state) == [[0, 1], [2, 3], [4, 0]]
    assert state.experts.usage[:4].tolist() == [[0, 0], [0, 0], [2, 2 + 5], [0, 0]]


@pytest.mark.parametrize(("count", "bucket"), [(29, 32), (1090, 1100)])
def test_the_work_list_has_each_sorted_row_once(count, bucket):
    """All rows choose expert 7, so it has several tiles, and none chooses expert 2."""
    state = with_rows(count, bucket, shape=ExpertShape(count=70, top_k=2, size=8), hidden_size=16)
    bias = torch.zeros(70, device=DEVICE)
    bias[7], bias[2] = 9, -9
    router = noise(70, 16, scale=0.25)
    compare(state, lambda ops: ops.route_rows(state, router, bias))
    wanted, start, height = [], 0, tile_height(state)
    for expert, rows in enumerate(state.experts.counts.tolist()):
        wanted += [[expert, start + at, min(height, rows - at)] for at in range(0, rows, height)]
        start += rows
    work = state.routing
    assert torch.stack([work.tile_expert, work.tile_start, work.tile_rows], 1)[: int(work.tiles)].tolist() == wanted
    assert len(wanted) <= most_tiles(state)
    assert [[tile[0] for tile in wanted].count(expert) for expert in (2, 7)] == [0, -(-count // height)]
    assert count > height


@pytest.mark.parametrize("ops", [reference, kernels], ids=["twin", "kernels"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_is_not_finite_harms_no_other_and_unchosen_experts_are_not_read(ops):
    state = with_rows(4, 4)
    layer = random_experts(state)
    layer.bias[4] = -9
    clean = output_of(layer, state, ops)
    layer.gate_up.weight[4 * 40 :] = layer.down.weight[4 * 40 :] = torch.nan
    state.normed[1, 3], state.normed[2] = torch.nan, torch.inf
    spoiled = output_of(layer, state, ops)
    assert chosen_experts(state)[1] == [0, 1]
    assert spoiled[1:3].isnan().all()
    torch.testing.assert_close(spoiled[::3], clean[::3])


@pytest.mark.parametrize("sums", [0, 3])
def test_the_output_goes_where_the_norm_expects_it(sums, monkeypatch):
    state = with_rows(2, 4)
    layer = random_experts(state)
    state.residual[:2] = start = noise(2, 40)
    wanted = start + output_of(layer, state, reference)
    for module in (kernels.experts, kernels.rowwise):
        monkeypatch.setattr(module, "partials", lambda state: state.branch[:sums])
    layer.run(kernels, state, None, layer.router)
    kernels.add_norm(state, Residual(), None, 0.0, False)
    torch.testing.assert_close(state.normed[:2], wanted, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", ["16 bits", "int8", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.usefixtures("each_kernel")
def test_a_rows_bits_depend_neither_on_the_other_rows_nor_on_the_bucket(stored, dtype):
    state = with_rows(1024, 1024, dtype, ExpertShape(count=32, top_k=4, size=384), hidden_size=2304)
    state, layer = replace(state, has_plain_residual=True), random_experts(state, stored)
    inputs, residuals = state.normed[:1024].clone(), noise(1024, 2304)

    def run(rows, bucket, ops=kernels):
        batch = in_bucket(state, bucket)
        batch.counts.computed.fill_(len(rows))
        batch.normed[: len(rows)], batch.residual[: len(rows)] = inputs[rows], residuals[rows]
        layer.run(ops, batch, None, layer.router)
        ops.add_norm(batch, Residual(), None, 0.0, False)
        return batch.residual[: len(rows)].clone()

    batches = [(1, 1), (3, 4), (16, 16), (30, 32), (5, 64), (100, 128), (256, 256), (300, 512)]
    with kernels.compiling():
        for count, bucket in [*batches, (1024, 1024)]:
            run(torch.arange(count), bucket)
    whole = run(torch.arange(1024), 1024)
    errors = (whole - run(torch.arange(1024), 1024, reference)).abs().amax(1)
    assert (errors > 0.1).sum() <= 1  # two experts may be too close to call
    for count, bucket in batches:
        rows = torch.randperm(1024)[:count]
        assert same_bits(run(rows, bucket), whole[rows]), (count, bucket)
