from dataclasses import replace
from functools import partial, reduce
from itertools import product

import pytest
import torch

from loopserve.ops import QkvWeights, Residual
from loopserve.ops.tiles import GpuInfo
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    FORMATS,
    MARKS,
    ON_GPU,
    PACKED,
    as_int8,
    compare,
    in_bucket,
    junk_state,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = MARKS

REAL = {"hidden_size": 2048, "intermediate_size": 5632, "num_heads": 16, "num_kv_heads": 16, "head_dim": 128}
ODD = {"hidden_size": 1096, "intermediate_size": 2888, "vocab_size": 3001, "num_heads": 9, "num_kv_heads": 3}
CASES = [
    pytest.param(dtype, rows, bucket, {}, id=f"{dtype}-{rows}")
    for dtype in DTYPES
    for rows, bucket in ((1, 1), (19, 32))
]
CASES += [
    pytest.param(torch.bfloat16, rows, bucket, REAL, id=f"real-{rows}", marks=pytest.mark.gpu)
    for rows, bucket in ((1, 1), (100, 128), (1900, 2048), (2100, 2304))
]
CASES += [  # sizes that no tile divides
    pytest.param(torch.float16, rows, bucket, ODD, id=f"odd-{rows}", marks=pytest.mark.gpu)
    for rows, bucket in ((3, 4), (130, 192), (600, 768), (1100, 2048))
]
cases = pytest.mark.parametrize(("dtype", "count", "bucket", "sizes"), CASES)
each_format = pytest.mark.parametrize("stored", [lambda weight: weight, as_int8], ids=["16 bits", "int8"])


def with_rows(dtype, count, bucket, sizes):
    state = in_bucket(junk_state(dtype, prefill_rows=bucket, records=bucket + 5, **sizes), bucket)
    state.counts.computed.fill_(count)
    put(state.rows.position, torch.randint(5000, (count,)))
    put(state.rows.record, torch.randperm(bucket + 5)[:count] + 1)
    put(state.rows.hidden_row, torch.randperm(bucket + 4)[:count])
    for view in (state.residual, state.normed, state.inner):
        view[:count].normal_()
    return state


@cases
@pytest.mark.usefixtures("each_kernel")
@each_format
def test_gemms(dtype, count, bucket, sizes, stored):
    state = with_rows(dtype, count, bucket, sizes)
    width, inner = state.normed.shape[1], state.inner.shape[1]
    qkv = noise(state.query.shape[1] + state.pool[0, 0].numel(), width, dtype=dtype, scale=0.1)
    gate_up, head = noise(2 * inner, width, dtype=dtype, scale=0.1), noise(state.logits.shape[1], width, dtype=dtype)
    bias, head_norms = noise(len(qkv), dtype=dtype), noise(2, state.pool.shape[-1], dtype=dtype)
    of_q_and_k = bias[: -state.pool[0, 0, 1].numel()]
    gate_up_bias, (qkv, gate_up, head) = noise(2 * inner, dtype=dtype), map(stored, (qkv, gate_up, head))
    compare(state, lambda ops: ops.rotary(state))
    for extras in ((), (bias,), (of_q_and_k,), (None, head_norms, 1e-6)):
        compare(state, lambda ops, extras=extras: ops.project_qkv(state, QkvWeights(qkv, *extras), 1))
    compare(state, lambda ops: ops.swiglu(state, gate_up))
    compare(state, lambda ops: ops.swiglu(state, gate_up, gate_up_bias))
    compare(state, lambda ops: ops.linear(state, state.normed, head, state.logits, state.counts.computed))
    compare(state, lambda ops: ops.swiglu(state, gate_up, gains=gate_up_bias))
    gains = noise(state.logits.shape[1], dtype=dtype)
    compare(state, lambda ops: ops.linear(state, state.normed, head, state.logits, state.counts.computed, gains))
    assert state.pool[state.rows.record[:count], 1].isfinite().all()
    assert state.logits[:count].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "count", "bucket"), [(torch.bfloat16, 3, 4), (torch.float16, 600, 768)])
@pytest.mark.parametrize("name", PACKED)
@pytest.mark.usefixtures("each_kernel")
def test_an_mlp_in_each_packed_format(dtype, count, bucket, name):
    state = with_rows(dtype, count, bucket, ODD)
    width, inner = state.normed.shape[1], state.inner.shape[1]
    gate_up, down = (
        FORMATS[name](noise(*shape, dtype=dtype, scale=0.03)) for shape in ((2 * inner, width), (width, inner))
    )

    def run(ops):
        ops.swiglu(state, gate_up)
        ops.project_branch(state, state.inner, down)
        ops.add_norm(state, Residual(), None, 1e-6, False, following=gate_up)

    compare(state, run, ignore=["branch"])
    assert state.residual[:count].isfinite().all()


@cases
@pytest.mark.usefixtures("each_kernel")
def test_k_and_v_reach_an_int8_pool_within_half_a_step(dtype, count, bucket, sizes):
    plain, state = with_rows(dtype, count, bucket, sizes), with_rows(dtype, count, bucket, sizes | {"int8": True})
    state.normed[:], state.rows.position[:], state.rows.record[:] = plain.normed, plain.rows.position, plain.rows.record
    state.frequencies[:], record = plain.frequencies, plain.rows.record[:count]
    qkv = noise(state.query.shape[1] + state.pool[0, 0].numel(), state.normed.shape[1], dtype=dtype, scale=0.1)
    qkv[-state.pool.shape[-1] :] = 0  # the last head of V
    for extras in ((), (None, noise(2, state.pool.shape[-1], dtype=dtype), 1e-6)):
        for own in (plain, state):
            kernels.rotary(own)
            kernels.project_qkv(own, QkvWeights(qkv, *extras), 1)
        values, scales = state.pool[record, 1].float(), state.pool_scales[record, 1, ..., None]
        assert ((values * scales - plain.pool[record, 1]).abs() <= 0.5001 * scales).all()
        assert torch.equal(values.abs().amax(-1, keepdim=True), 127.0 * (scales > 0))
        assert same_bits(state.query, plain.query)
        assert state.pool_scales.isfinite().sum() == scales.numel()


@cases
@each_format
def test_norms_and_gate(dtype, count, bucket, sizes, stored):
    state = with_rows(dtype, count, bucket, sizes)
    width = state.normed.shape[1]
    first, second, embedding = noise(width, dtype=dtype), noise(width, dtype=dtype), noise(70, width, dtype=dtype)
    gate, bias = noise(1, width), noise(1)
    down = stored(noise(width, state.inner.shape[1], dtype=dtype, scale=0.03))

    def end_branch(residual_rule, norm, to_hidden, ops):
        ops.project_branch(state, state.inner, down)
        ops.add_norm(state, residual_rule, norm, 1e-6, to_hidden)

    for options in (
        (Residual(), second, False),
        (Residual(branch_scale=0.3, bias=first), None, True),
        (Residual(sum_norm=first), None, False),
        (Residual(branch_norm=first), second, True),
        (Residual(first, 0.3, second, rates=second, branch_eps=0.01), None, False),
    ):
        compare(state, partial(end_branch, *options), ignore=["branch"])
    state.loop_input.normal_()
    compare(state, lambda ops: ops.exit_signals(state, None, None))
    assert (state.change[:count] > 0).all()
    compare(state, lambda ops: ops.exit_signals(state, gate, bias))

    put(state.report.row, torch.arange(0, count, 2))
    state.report.logit_rows.fill_((count + 1) // 2)
    compare(state, lambda ops: ops.gather_logit_rows(state, None, 1e-6, 1.0))
    compare(state, lambda ops: ops.gather_logit_rows(state, first, 1e-6, 0.25))

    depth = torch.randint(2, (count,), device=DEVICE)
    put(state.rows.depth, depth)
    put(state.rows.token, torch.randint(70, (count,)))
    state.hidden[state.rows.hidden_row[:count][depth == 0]] = torch.nan
    compare(state, lambda ops: ops.embed(state, embedding, 1.0, first, 1e-6))
    compare(state, lambda ops: ops.embed(state, embedding, 3.0, first, 1e-6, state_norm=second))
    assert state.normed[:count].isfinite().all()
    assert state.gate[:count].isfinite().all()


def split_k_sums(monkeypatch, state, down):
    """Yields the result of one GEMM with serial split-K, and then with four parallel splits."""
    if not ON_GPU:
        for module in (kernels.gemm, kernels.branch_sums):
            monkeypatch.setattr(module, "gpu_info", lambda _: GpuInfo(108, 163 * 1024, False))

    def end_branch(sized, ops):
        sized.residual.zero_()
        ops.project_branch(sized, sized.inner, down)
        ops.add_norm(sized, Residual(), None, 1e-6, False)

    for bucket, partials in ((384, 1), (4, 4)):
        state.branch.fill_(torch.nan)
        compare(state, partial(end_branch, in_bucket(state, bucket)), ignore=["branch"])
        assert state.branch[:, :3].isfinite().all((1, 2)).sum() == partials
        yield state.residual[:3].clone()


@pytest.mark.parametrize("inner", [128, 200, 512])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_serial_and_parallel_split_k_add_their_spans_in_order(monkeypatch, dtype, inner):
    """Each span's own sum is exact, in the interpreter too. Their sizes differ, so adding them up rounds."""
    state = with_rows(dtype, 3, 384, {"hidden_size": 520, "intermediate_size": inner})
    scales = torch.tensor([2.0**-12, 2.0**3, 2.0**-11, 2.0**-13], device=DEVICE).repeat_interleave(128)[:inner]
    state.inner[:3] = torch.randint(-15, 16, (3, inner), device=DEVICE)
    down = (torch.randint(-15, 16, (520, inner), device=DEVICE) * scales).to(dtype)
    pieces = zip(state.inner[:3].double().split(128, 1), down.double().split(128, 1), strict=True)
    spans = [(x @ weight.T).float() for x, weight in pieces]
    wanted = reduce(torch.add, spans)
    assert torch.equal(wanted, reduce(torch.add, spans[::-1])) == (len(spans) <= 2)
    assert [torch.equal(found, wanted) for found in split_k_sums(monkeypatch, state, down)] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("inner", [128, 200, 512])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@each_format
def test_serial_and_parallel_split_k_give_the_same_bits(monkeypatch, dtype, inner, stored):
    state = with_rows(dtype, 3, 384, {"hidden_size": 520, "intermediate_size": inner})
    assert same_bits(*split_k_sums(monkeypatch, state, stored(noise(520, inner, dtype=dtype, scale=0.1))))


@pytest.mark.parametrize("width", [40, *(pytest.param(width, marks=pytest.mark.gpu) for width in (521, 2048))])
@pytest.mark.usefixtures("each_kernel")
@each_format
def test_a_large_buckets_gemm_adds_to_a_plain_residual_as_the_norm_does(monkeypatch, width, stored):
    card = kernels.branch_sums.gpu_info(torch.device(DEVICE))._replace(architecture="90")
    monkeypatch.setattr(kernels.branch_sums, "gpu_info", lambda _: card)
    state = replace(with_rows(DTYPES[-1], 5, 384, {"hidden_size": width}), has_plain_residual=True)
    down, norm = stored(noise(width, 56, dtype=DTYPES[-1], scale=4).round()), noise(width, dtype=DTYPES[-1])
    state.inner.round_()  # so that the interpreter's sums are the same in any tile
    if ON_GPU:  # where an atomic addition flushes subnormal numbers
        state.residual[:2] *= 1e-38
        state.inner[0], state.inner[1] = 0, state.inner[1] * 1e-38
    start, results = state.residual.clone(), []

    def end_branch(sized, ops):
        ops.project_branch(sized, sized.inner, down)
        ops.add_norm(sized, Residual(), norm, 1e-6, False)

    for bucket in (384, 16):
        state.residual[:], state.branch[:] = start, torch.nan
        compare(state, partial(end_branch, in_bucket(state, bucket)), ignore=["branch"])
        results.append(torch.cat([state.residual[:5], state.normed[:5]], 1))
        state.branch.fill_(torch.nan)
        kernels.project_branch(in_bucket(state, bucket), state.inner, down)
        assert state.branch.isnan().all() == (bucket == 384)
    assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        *product([torch.bfloat16, torch.float16, torch.float32], ["16 bits", "int8"]),
        (torch.bfloat16, "nvfp4"),
        (torch.float16, "mxfp8"),
    ],
)
def test_gemms_are_batch_invariant(dtype, each_kernel, name):
    state, stored = with_rows(dtype, 2304, 2304, REAL), FORMATS[name]
    qkv, gate_up, down = (
        stored(noise(*shape, dtype=dtype, scale=0.03)) for shape in ((6144, 2048), (11264, 2048), (2048, 5632))
    )
    kernels.rotary(state)
    normed = state.normed.clone()

    def results(bucket):
        sized = in_bucket(state, bucket)
        state.counts.computed.fill_(bucket)
        for view in (state.query, state.inner, state.branch, state.pool):
            view.fill_(torch.nan)
        state.normed[:], state.residual[:] = normed, 0
        kernels.project_qkv(sized, QkvWeights(qkv), 0)
        kernels.swiglu(sized, gate_up)
        kernels.project_branch(sized, state.inner, down)
        kernels.add_norm(sized, Residual(), None, 1e-6, False)
        stored = state.pool[state.rows.record[:bucket], 0].flatten(1)
        return torch.cat([state.query[:bucket], stored, state.inner[:bucket], state.residual[:bucket]], 1)

    largest = results(2304)
    assert largest.isfinite().all()
    for bucket in (1, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 2112, 2176):
        assert same_bits(results(bucket), largest[:bucket]), bucket
