"""The kernels of short convolutions, mixed residuals, attention with a relative bias, and capped logits."""

import json
from functools import partial

import pytest
import torch

from loopserve import SamplingParams
from loopserve.bench.shapes import SHAPES
from loopserve.layers.loader import WeightLoader
from loopserve.layers.weights import WeightMap
from loopserve.models import model_from_config
from loopserve.ops import Join, Residual, reference
from loopserve.ops.reference.int8 import quantize
from tests.doubles import SimulatedGpu
from tests.driving import assert_same, force_drafts
from tests.families import CONFIGS
from tests.ops.test_attention import set_rows
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    FORMATS,
    MARKS,
    ON_GPU,
    compare,
    in_bucket,
    junk,
    junk_state,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = MARKS

LAYERS = {
    "num_hidden_layers": 8,
    "layer_types": ["hybrid_sliding", "hybrid"] * 4,
    "n_layers_per_attn_res_block": 2,
    "loop_config": {"core_start": 2, "core_end": 6},
}
TINY = CONFIGS["inkling"] | LAYERS | {"sliding_window_size": 270, "rel_extent": 300, "num_attention_heads": 6}
TINY |= {"swa_num_attention_heads": 6, "loop_config": LAYERS["loop_config"] | {"gate_rank": 20}}
REAL_WIDTHS = SHAPES["inkling-2-mini"] | LAYERS | {"vocab_size": 1000, "unpadded_vocab_size": 998}
REAL_WIDTHS |= {"n_routed_experts": 10, "log_scaling_n_floor": 512}
each_size = pytest.mark.parametrize(
    ("config", "dtype"),
    [
        *(pytest.param(TINY, dtype, id=str(dtype)) for dtype in DTYPES),
        pytest.param(REAL_WIDTHS, torch.bfloat16, id="real widths", marks=pytest.mark.gpu),
    ],
)


def model_and_state(config, dtype, lengths, int8=False):
    """Depth 2 of each slot has scattered records and pages. All that a row may read is noise."""
    model, weights = model_from_config(config), WeightMap(partial(junk, device=DEVICE), dtype)
    spec, loader = model.build(weights), WeightLoader(weights.targets, {})
    for name, tensor in loader.random(torch.device(DEVICE)):
        loader.store(name, tensor)
    records = sum(lengths)
    state = junk_state(
        dtype, slots=len(lengths), positions=max(lengths), records=records, int8=int8, **vars(model.shape)
    )
    pages, ids = state.record_pages, 1 + torch.randperm(records, device=DEVICE)
    pages[:, ids] = (1 + torch.randperm(len(pages) * records, device=DEVICE)).int().view(len(pages), -1)
    for slot, own in enumerate(ids.split(lengths)):
        put(state.page_table[slot, 2], own)
    if int8:
        state.pool[1:], state.pool_scales[1:] = quantize(noise(*state.pool[1:].shape))
    else:
        state.pool[1:].normal_()
    for buffer in (state.hidden, state.residual, state.conv.entries):
        buffer.normal_()
    return spec, state


def place_rows(state, decoding, chunks=()):
    count, rows = set_rows(state, decoding, chunks), state.rows
    rows.record[:count] = state.page_table.view(-1)[rows.table_start[:count] + rows.position[:count]]
    put(rows.hidden_row, torch.randperm(count))
    put(rows.tick_row, torch.randperm(count))
    put(rows.depth, 1 + torch.arange(count) % 3)
    return count


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 9])
def test_a_row_finds_the_positions_before_it(length):
    """The ring has four entries, so the longer runs overwrite what their first rows read."""
    _, state = model_and_state(CONFIGS["inkling"], torch.float32, [20] * 3)
    count = place_rows(state, [(0, 1), (1, 4 + length)], [(1, 4, 4 + length), (2, 0, 2)])
    history = state.conv.entries.flatten(0, 2)
    before, first = history.clone(), (1 * 4 + 2) * state.conv.entries.shape[2]
    compare(in_bucket(state, 16), lambda ops: ops.plan_history(in_bucket(state, 16)))
    own, earlier_rows, earlier_entries = (part[:count] for part in state.conv[1:])
    assert same_bits(history[earlier_entries[2]], before[[first + position % 4 for position in (1, 2, 3)]])
    assert earlier_rows[1, -1] == 1 + length
    assert earlier_entries[0].tolist()[:2] == earlier_entries[-1].tolist()[:2] == [-1, -1]
    written = own[own >= 0].tolist()
    assert len(set(written)) == len(written) and set(written).isdisjoint(earlier_entries.flatten().tolist())


@each_size
def test_each_mix_of_a_prelude_a_loop_and_a_coda(config, dtype):
    spec, state = model_and_state(config, dtype, [12, 12])
    count, state = place_rows(state, [(0, 1)], [(1, 6, 8)]), in_bucket(state, 4)
    reference.plan_history(state)

    def check(operation, *arguments):
        state.attended[:count].normal_()

        def run(ops):
            ops.project_branch(state, state.attended, spec.blocks[0].branch.output.weight)
            getattr(ops, operation)(state, *arguments)

        compare(state, run, ignore={"branch"})

    for stage, join, carried in zip(spec.stages, (Join(None, closes=True), None, None), (2, 0, None), strict=True):
        for block in stage.blocks:
            check("mix_sums", join, block.mixing.mix, spec.eps, False)
            assert state.normed[:count].isfinite().all()
            join = block.mixing.join
        if carried is None:
            check("mix_sums", join, stage.output_mix, spec.eps, True)
        else:
            check("carry_sums", join, 1, carried)
    assert state.coda_output[:count].isfinite().all()


@each_size
@pytest.mark.parametrize(
    ("slides", "int8"), [(True, False), (False, False), (True, True)], ids=["sliding", "full", "int8"]
)
@pytest.mark.usefixtures("each_kernel")
def test_heads_and_attention(config, dtype, slides, int8):
    longest = 9000 if config is REAL_WIDTHS else 530
    spec, state = model_and_state(config, dtype, [1, 262, longest, longest], int8)
    layer = spec.stages[1].blocks[0 if slides else 2].branch
    decoding = [(0, 0), *((1, position) for position in range(255, 262)), (2, longest - 1)]
    count = place_rows(state, decoding, [(3, longest - 4, longest)])
    state = in_bucket(state.for_sliding_layers() if slides else state, 16)
    keys, values = (noise(count, each.weight.shape[0], scale=2) for each in (layer.key, layer.value))
    state.relative.query_side[:count].normal_(0, 2)
    reference.plan_history(state)

    def prepare(ops):
        ops.plan_attention(state)
        ops.prepare_heads(state, keys, values, layer.heads, layer.layer)
        bias, position = state.relative.bias[:count], state.rows.position[:count, None, None]
        bias.masked_fill_(torch.arange(bias.shape[2], device=DEVICE) > position, torch.nan)  # these are not defined
        if int8:  # the two may round a channel to neighbouring steps
            kv = state.layer_kv(layer.layer)
            stored.append(kv.pool[kv.row_pages[:count]].float())

    def attend(ops, state):
        ops.attend(state, ops.plan_attention(state), layer.layer, 0.11, layer.heads.profiles.shape[1])

    stored = []
    compare(state, prepare, ignore={"pool", "new_kv"} if int8 else ())
    if int8:
        torch.testing.assert_close(*stored, rtol=0, atol=2 if dtype == torch.bfloat16 else 1)
    compare(state, partial(attend, state=state))
    assert state.attended[:count].isfinite().all()

    together = state.attended[:count].clone()
    for row, rows in ((3, ([decoding[3]],)), (count - 1, ([], [(3, longest - 1, longest)]))):
        for buffer in (state.query, state.relative.query_side, state.relative.bias):
            buffer[0] = buffer[row]
        place_rows(state, *rows)
        attend(kernels, in_bucket(state, 1))
        torch.testing.assert_close(state.attended[0], together[row], **{"rtol": 0, "atol": 0} if ON_GPU else {})


@pytest.mark.gpu
@pytest.mark.parametrize("bucket", [4, 128])
@pytest.mark.usefixtures("each_kernel")
def test_gemms_side_by_side_wait_for_their_inputs_and_all_end_before_the_next_kernel(bucket):
    """The first GEMM is by far the longest. The norms before and after them use programmatic dependent launch."""
    state = in_bucket(junk_state(torch.bfloat16, hidden_size=2304, intermediate_size=2**15, prefill_rows=128), bucket)
    state.counts.computed.fill_(3)
    long, *short = (noise(*shape, dtype=torch.bfloat16, scale=0.01) for shape in [(2304, 2**15), *[(1056, 2304)] * 2])
    outs = torch.empty(2, len(state.normed), 1056, device=DEVICE)
    state.inner.normal_()
    for _ in range(3):
        state.residual[:3] = start = noise(3, 2304, dtype=torch.bfloat16).float()
        state.normed[:] = outs[:] = torch.nan
        torch.cuda._sleep(10**7)  # so that all kernels are queued before any starts
        kernels.import_branch(state, state.branch[:0])
        kernels.add_norm(state, Residual(), None, 0.0, False)
        others = [(state.normed, weight, out) for weight, out in zip(short, outs, strict=True)]
        kernels.linears(state, [(state.inner, long, state.branch[0]), *others])
        kernels.add_norm(state, Residual(), None, 0.0, False)
        close = partial(torch.testing.assert_close, rtol=0, atol=5e-3)
        close(outs[:, :3], start @ torch.stack(short).float().mT)
        close(state.residual[:3], start + state.inner[:3].float() @ long.float().T)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_gemms_side_by_side_have_the_same_bits_in_every_bucket(stored, dtype):
    """On Hopper, the second is the portable GEMM in a small bucket, and Hopper's in a large one."""
    state = junk_state(dtype, hidden_size=2304, prefill_rows=128)
    state.normed.normal_()
    weight, found = FORMATS[stored](noise(1056, 2304, dtype=dtype, scale=0.02)), []
    for bucket in (128, 32, 1):
        state.counts.computed.fill_(bucket)
        first, second = torch.zeros(2, bucket, 1056, device=DEVICE)
        kernels.linears(in_bucket(state, bucket), [(state.normed, weight, first), (state.normed, weight, second)])
        found.append(second)
        assert same_bits(second, first) and same_bits(second, found[0][:bucket]) and second.any()


def test_capped_logits():
    state = in_bucket(junk_state(torch.float32, vocab_size=2100), 4)
    state.report.logit_rows.fill_(3)
    state.logits[:3].normal_(0, 20)
    compare(state, lambda ops: ops.cap_logits(state, 30))
    assert 29 < state.logits[:3].max() <= 30


@pytest.mark.skipif(ON_GPU, reason="the engine's GPU tests run the kernels for real")
def test_the_engine_runs_on_interpreted_kernels(make_llm, checkpoints):
    card, params = SimulatedGpu(), SamplingParams(max_tokens=2, temperature=0)
    card.ops = kernels
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "enforce_eager": True, "async_scheduling": False}
    llms = make_llm(checkpoints("inkling"), card, **options), make_llm(checkpoints("inkling"))
    assert_same(*(llm.generate([[5, 6, 7]], params)[0] for llm in llms))


@pytest.mark.gpu
def test_real_widths_give_the_same_bits_in_chunks_from_the_cache_and_with_drafts(make_llm, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS))
    make = partial(make_llm, tmp_path, "cuda", dtype="bfloat16", load_format="dummy", max_model_len=2048)
    make = partial(make, kv_cache_memory_bytes=2**30, max_num_seqs=4)
    text = [(7 * at * at + 3 * at) % 997 for at in range(1400)]
    prompts = [text, [*text[:1301], 5], text[:250], [9]]
    params = SamplingParams(max_tokens=24, seed=1, logprobs=3, ignore_eos=True)
    plain = make(max_num_batched_tokens=61, enable_prefix_caching=False, speculate=False, enforce_eager=True)
    outputs = force_drafts(make(max_num_batched_tokens=400, speculate=True)).generate(prompts, params)
    assert outputs[1].num_cached_tokens == 1301
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.outputs[0].finish_reason == "length"
        assert_same(output, plain.generate([prompt], params)[0], "cuda")
