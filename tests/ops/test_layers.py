from functools import partial

import pytest
import torch

from loopserve.ops.weights import Junction, Projection
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    MARKS,
    ON_GPU,
    compare,
    in_bucket,
    junk_batch,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = MARKS
Card = kernels.launch.Card

REAL = {"hidden_size": 2048, "intermediate_size": 5632, "num_heads": 16, "num_kv_heads": 16, "head_dim": 128}
ODD = {"hidden_size": 1096, "intermediate_size": 2888, "vocab_size": 3001, "num_heads": 9, "num_kv_heads": 3}
CASES = [
    pytest.param(dtype, rows, bucket, {}, id=f"{dtype}-{rows}")
    for dtype in DTYPES
    for rows, bucket in ((1, 1), (19, 32))
]
CASES += [
    pytest.param(torch.bfloat16, rows, bucket, REAL, id=f"real-{rows}", marks=pytest.mark.gpu)
    for rows, bucket in ((1, 1), (100, 128), (2100, 2304))
]
CASES += [  # sizes that no tile divides
    pytest.param(torch.float16, rows, bucket, ODD, id=f"odd-{rows}", marks=pytest.mark.gpu)
    for rows, bucket in ((3, 4), (130, 192), (600, 768))
]
cases = pytest.mark.parametrize(("dtype", "count", "bucket", "sizes"), CASES)


def with_rows(dtype, count, bucket, sizes):
    batch = in_bucket(junk_batch(dtype, script_rows=bucket, records=bucket + 5, **sizes), bucket)
    batch.counts.computed.fill_(count)
    put(batch.rows.position, torch.randint(5000, (count,)))
    put(batch.rows.record, torch.randperm(bucket + 5)[:count] + 1)
    put(batch.rows.home, torch.randperm(bucket + 4)[:count])
    for view in (batch.residual, batch.normed, batch.inner):
        view[:count].normal_()
    return batch


@cases
@pytest.mark.usefixtures("each_kernel")
def test_products(dtype, count, bucket, sizes):
    batch = with_rows(dtype, count, bucket, sizes)
    width, inner = batch.normed.shape[1], batch.inner.shape[1]
    qkv = noise(batch.query.shape[1] + batch.pool[0, 0].numel(), width, dtype=dtype, scale=0.1)
    gate_up, head = noise(2 * inner, width, dtype=dtype, scale=0.1), noise(batch.logits.shape[1], width, dtype=dtype)
    bias, head_norms = noise(len(qkv), dtype=dtype), noise(2, batch.pool.shape[-1], dtype=dtype)
    of_q_and_k = bias[: -batch.pool[0, 0, 1].numel()]
    compare(batch, lambda ops: ops.rotary(batch))
    for extras in ((), (bias,), (of_q_and_k,), (None, head_norms, 1e-6)):
        compare(batch, lambda ops, extras=extras: ops.project_qkv(batch, Projection(qkv, *extras), 1))
    compare(batch, lambda ops: ops.swiglu(batch, gate_up))
    compare(batch, lambda ops: ops.linear(batch, batch.normed, head, batch.logits, batch.counts.computed))
    assert batch.pool[batch.rows.record[:count], 1].isfinite().all()
    assert batch.logits[:count].isfinite().all()


@cases
def test_norms_and_gate(dtype, count, bucket, sizes):
    batch = with_rows(dtype, count, bucket, sizes)
    width = batch.normed.shape[1]
    first, second, embedding = noise(width, dtype=dtype), noise(width, dtype=dtype), noise(70, width, dtype=dtype)
    gate, bias = noise(1, width), noise(1)
    down = noise(width, batch.inner.shape[1], dtype=dtype, scale=0.03)

    def end_branch(junction, norm, closing, ops):
        ops.project_branch(batch, batch.inner, down)
        ops.add_norm(batch, junction, norm, 1e-6, closing)

    for ending in (
        (Junction(), second, False),
        (Junction(branch_scale=0.3), None, True),
        (Junction(sum_norm=first), None, False),
        (Junction(branch_norm=first), second, True),
    ):
        compare(batch, partial(end_branch, *ending), ignore=["branch"])
    compare(batch, lambda ops: ops.exit_gate(batch, gate, bias))

    put(batch.report.row, torch.arange(0, count, 2))
    batch.report.picks.fill_((count + 1) // 2)
    compare(batch, lambda ops: ops.gather_picks(batch, None, 1e-6, 1.0))
    compare(batch, lambda ops: ops.gather_picks(batch, first, 1e-6, 0.25))

    depth = torch.randint(2, (count,), device=DEVICE)
    put(batch.rows.depth, depth)
    put(batch.rows.token, torch.randint(70, (count,)))
    batch.hidden[batch.rows.home[:count][depth == 0]] = torch.nan
    compare(batch, lambda ops: ops.enter(batch, embedding, 1.0, first, 1e-6))
    compare(batch, lambda ops: ops.enter(batch, embedding, 3.0, first, 1e-6, state_norm=second))
    assert batch.normed[:count].isfinite().all()
    assert batch.gate[:count].isfinite().all()


@pytest.mark.parametrize("inner", [128, 200, 512])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_split_product_gives_the_same_sums_apart_and_together(monkeypatch, dtype, inner):
    if not ON_GPU:
        for module in (kernels.matmul, kernels.rowwise):
            monkeypatch.setattr(module, "card", lambda _: Card(108, 163 * 1024, False))
    batch = with_rows(dtype, 3, 192, {"hidden_size": 520, "intermediate_size": inner})
    down, before, results = noise(520, inner, dtype=dtype, scale=0.1), batch.residual.clone(), []

    def end_branch(sized, ops):
        sized.residual.copy_(before)
        ops.project_branch(sized, sized.inner, down)
        ops.add_norm(sized, Junction(), None, 1e-6, False)

    for bucket, partials in ((192, 1), (4, 4)):
        batch.branch.fill_(torch.nan)
        compare(batch, partial(end_branch, in_bucket(batch, bucket)), ignore=["branch"])
        assert batch.branch[:, :3].isfinite().all((1, 2)).sum() == partials
        results.append(batch.residual[:3].clone())
    assert not ON_GPU or same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_has_the_same_bits_in_every_bucket(dtype, each_kernel):
    batch = with_rows(dtype, 2304, 2304, REAL)
    qkv, gate_up, down = (
        noise(*shape, dtype=dtype, scale=0.03) for shape in ((6144, 2048), (11264, 2048), (2048, 5632))
    )
    kernels.rotary(batch)
    normed = batch.normed.clone()

    def results(bucket):
        sized = in_bucket(batch, bucket)
        batch.counts.computed.fill_(bucket)
        for view in (batch.query, batch.inner, batch.branch, batch.pool):
            view.fill_(torch.nan)
        batch.normed[:], batch.residual[:] = normed, 0
        kernels.project_qkv(sized, Projection(qkv), 0)
        kernels.swiglu(sized, gate_up)
        kernels.project_branch(sized, batch.inner, down)
        kernels.add_norm(sized, Junction(), None, 1e-6, False)
        stored = batch.pool[batch.rows.record[:bucket], 0].flatten(1)
        return torch.cat([batch.query[:bucket], stored, batch.inner[:bucket], batch.residual[:bucket]], 1)

    largest = results(2304)
    assert largest.isfinite().all()
    for bucket in (1, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2112, 2176):
        assert same_bits(results(bucket), largest[:bucket]), bucket
