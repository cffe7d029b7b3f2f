"""Each kind of defect, put in on purpose, is reported."""

import pytest
import torch

from loopserve.engine import Engine
from loopserve.errors import CheckpointError
from loopserve.ops import reference
from loopserve.scheduler.prefix_cache import PrefixCache
from loopserve.scheduler.scheduler import Scheduler
from loopserve.worker.graphs import Graphs
from tests.driving import write_unchecked


@pytest.fixture(autouse=True)
def audited_engines():
    """Off, because these engines are broken and the verification itself has to say so."""


def split_k_gemm(state, x, weight, following):
    """Sums K in more pieces in a larger bucket, as a library's split-K does. The pieces are added in bfloat16."""
    rows, pieces = state.bucket.rows, 2 if state.bucket.rows < 16 else 4
    if x.device.type == "cpu":
        rows = int(state.counts.computed)  # a graph cannot read the count, and a CPU should not pay for padding
    pairs = zip(x[:rows].chunk(pieces, 1), weight.chunk(pieces, 1), strict=True)
    state.branch[:, :rows] = 0
    state.branch[0, :rows] = sum((part @ columns.T).to(torch.bfloat16) for part, columns in pairs)


def only_arm(report):
    (arm,) = report.arms
    assert not report.passed and not arm.passed
    return arm


def test_a_batch_dependent_gemm_shows_as_differences(check, monkeypatch):
    monkeypatch.setattr(reference, "project_branch", split_k_gemm)
    arm = only_arm(check("simulated", "concurrency-32"))
    assert arm.differences.logprobs and arm.differences.largest_gap > 0.01
    assert not arm.faults


@pytest.mark.gpu
def test_a_batch_dependent_gemm_shows_on_a_gpu(check, monkeypatch):
    monkeypatch.setattr("loopserve.ops.triton.project_branch", split_k_gemm)
    arm = only_arm(check("cuda", "concurrency-32", options={"dtype": "bfloat16"}))
    assert arm.differences.logprobs and arm.work.graph_replays
    assert not arm.faults


def test_a_copy_that_is_left_out_shows_in_tokens_and_states(check, monkeypatch):
    def zero_skipped(state):
        rows = state.rows
        for row in rows.last[: int(state.counts.prompt_start)].nonzero()[:, 0]:
            state.pool[state.page_table[rows.slot[row], rows.depth[row] + 1 :, rows.position[row]]] = 0

    monkeypatch.setattr(reference, "copy_skipped", zero_skipped)
    arm = only_arm(check("cpu", "copy-states"))
    assert arm.differences.tokens
    assert "hidden states differ" in arm.faults[0] and "gate values differ" in arm.faults[1]


def test_a_leaked_record_is_a_fault(check, monkeypatch):
    free = Scheduler._free

    def leak(scheduler, running):
        free(scheduler, running)
        if scheduler.capacity.slots > 1 and not scheduler.running:
            scheduler.kv.pool.allocate(1)

    monkeypatch.setattr(Scheduler, "_free", leak)
    arm = only_arm(check("cpu", "token-stops"))
    assert not arm.differences.total
    assert arm.faults[0] == "records that did not come back: 1" and "records are lost" in arm.faults[1]


def test_leaked_slots_end_in_a_report_and_not_in_a_hang(check, monkeypatch):
    free = Scheduler._free

    def leak(scheduler, running):
        free(scheduler, running)
        if scheduler.capacity.slots > 1:
            scheduler.free_slots.clear()

    monkeypatch.setattr(Scheduler, "_free", leak)
    arm = only_arm(check("cpu", "token-stops"))
    assert "stalled" in arm.faults[0] and "a slot is lost" in arm.faults[1]


def test_an_eager_tick_in_a_graph_arm_is_a_fault(check, monkeypatch):
    select = Graphs.select
    monkeypatch.setattr(Graphs, "select", lambda graphs, bucket: None if bucket.prompts else select(graphs, bucket))
    arm = only_arm(check("simulated", "token-stops"))
    assert not arm.differences.total
    assert arm.faults == [f"{arm.work.eager_ticks} of {arm.work.ticks} ticks ran without a graph"]


def test_arms_that_do_not_exercise_what_they_name_fail(check, monkeypatch):
    monkeypatch.setattr(PrefixCache, "insert", lambda *_: None)
    names = "gate", "delayed-gate", "cold-cache", "warm-cache", "n-samples"
    report = check("cpu", *names, exit_threshold=1.0)
    assert [(arm.name, arm.differences.total, len(arm.faults)) for arm in report.arms] == [(n, 0, 1) for n in names]
    assert not report.passed


def test_a_model_that_gives_nan_everywhere_does_not_pass_for_equal(check, monkeypatch):
    start = Engine.__init__

    def poisoned(engine, config):
        start(engine, config)
        write_unchecked(engine, "model.norm.weight", torch.full((128,), torch.nan))

    monkeypatch.setattr(Engine, "__init__", poisoned)
    with pytest.raises(CheckpointError, match="not finite"):
        check("cpu", "trace")
