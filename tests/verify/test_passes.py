"""A sound engine passes, and the arms do the work that they name."""

import json
from random import Random

import pytest
import torch

from loopserve.bench.shapes import OURO_1_4B, OURO_SMALL
from loopserve.bench.synthetic_text import write_tokenizer
from loopserve.config import EngineConfig
from loopserve.ops.limits import MIN_SPAN
from loopserve.verify import Settings, table, verify
from loopserve.verify.arms import ARMS
from loopserve.verify.cases import built_in_prompts, draw_noise
from loopserve.verify.suite import MIN_TOKENS
from tests.checkpoints import OURO_RANDOM
from tests.families import FAMILIES, MIXED_EXITS
from tests.packed import write_packed


def assert_passed(report):
    assert report.passed, "\n".join([*table.opening(report), *map(table.row, report.arms), *table.closing(report)])


def assert_complete(report, skipped):
    assert_passed(report)
    arms = {arm.name: arm for arm in report.arms}
    assert report.skipped.keys() == skipped
    assert arms.keys() == {arm.name for arm in ARMS} - skipped
    assert len(report.depths) > 1
    assert (arms["concurrency-128"].most_running, arms["concurrency-128"].requests) == (128, 256)
    assert arms["preemption"].work.preemptions and arms["copy-preemption"].work.preemptions
    assert arms["warm-cache"].work.prefix_hit_tokens > arms["cold-cache"].work.prefix_hit_tokens > 0
    assert arms["speculation"].work.guesses_made > arms["speculation"].work.guesses_accepted > 0
    assert arms["copy-states"].work.guesses_made == 0
    for name, arm in arms.items():
        assert arm.differences.compared > arm.requests
        assert arm.work.ticks == (arm.work.eager_ticks if name == "eager" else arm.work.graph_replays) > 0


def assert_exact(report):
    assert (report.tolerance, report.dtype) == (0, "bfloat16")
    assert {(arm.differences.total, arm.differences.ties, arm.differences.largest_gap) for arm in report.arms} == {
        (0, 0, 0)
    }


def test_every_arm_passes_with_graphs_and_run_ahead(check):
    assert_complete(check("simulated", context=96), skipped={"shared-prefix"})


def test_both_int8_formats_pass(check):
    arms = "concurrency-16", "shared-prefix", "copy-states", "speculation", "chunk-7", "preemption"
    report = check("simulated", *arms, context=300, options={"kv_cache_dtype": "int8", "quantization": "int8"})
    assert_passed(report)
    assert len(report.arms) == len(arms)


def test_the_states_of_prompts_in_several_chunks_are_compared_where_they_are_computed(check):
    assert_passed(check("cpu", "copy-states", context=300, options={"max_num_batched_tokens": 128}))


def test_a_checkpoint_without_a_tokenizer_or_a_threshold_passes(check):
    arms = "gate", "delayed-gate", "text-stops", "token-stops", "eager", "constraints"
    report = check("cpu", *arms, model=OURO_RANDOM, options={"load_format": "dummy"})
    assert_passed(report)
    assert report.exit_threshold == 0.5
    assert report.skipped.keys() == {"text-stops", "eager", "constraints"}


def test_the_built_in_prompts_reach_past_the_splits_of_decode_attention():
    lengths = sorted(map(len, built_in_prompts(draw_noise(100), Random(0), room=2048)))
    assert lengths[-2] < MIN_SPAN < lengths[-2] + MIN_TOKENS - 1 and lengths[-1] > 2 * MIN_SPAN


def test_a_plain_transformer_with_a_short_context_passes(check, tiny_llama):
    report = check("cpu", "concurrency-16", "gate", "chunk-61", "preemption", model=tiny_llama)
    assert_passed(report)
    assert report.skipped.keys() == {"gate", "chunk-61"}


NO_EXIT_RULE = {"gate", "delayed-gate"}
NO_SPECULATION = {"speculation", "speculation-updates", "speculation-copy"}
ONE_LOOP = NO_EXIT_RULE | {"trace", "copy-states"}
NO_SHARING = {"cold-cache", "warm-cache", "n-samples", "shared-prefix", "episodes"}
TWO_WAY = {"scores", "episodes", "episodes-rebuilt", "chunk-7", "chunk-61"}
SKIPPED = {"huginn": set(), "nanbeige": NO_EXIT_RULE, "granite": ONE_LOOP | NO_SHARING | NO_SPECULATION}
SKIPPED |= {"dory": NO_EXIT_RULE, "hrm_text": NO_EXIT_RULE | TWO_WAY, "looped_qwen3": NO_EXIT_RULE}
SKIPPED |= {"inkling": NO_EXIT_RULE | {"trace", "copy-states"}}


@pytest.mark.parametrize("family", ["llama", "nanbeige", "granite", "huginn", "dory", "hrm_text", "inkling"])
def test_every_family_passes(check, family, model):
    """A Qwen is a Llama."""
    arms = {"concurrency-16", "gate", "delayed-gate", "trace", "warm-cache", "cancellations", "scores", "chunk-7"}
    arms |= {"copy-states", "preemption", "copy-preemption", "speculation", "constraints"}
    short = {"hf_overrides": {"block_size" if family == "huginn" else "max_position_embeddings": 40}}
    report = check("simulated", *arms, model=model, options=short, exit_threshold=MIXED_EXITS.get(family))
    assert_passed(report)
    assert report.skipped.keys() == arms & SKIPPED.get(family, ONE_LOOP)


def test_a_packed_model_passes(check, tmp_path):
    report = check("simulated", "speculation-updates", model=write_packed(tmp_path / "packed", "mixed"))
    assert_passed(report)
    assert [arm.name for arm in report.arms] == ["speculation-updates"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_every_family_is_exact_on_a_gpu(family, model):
    config = EngineConfig(model=model, device="cuda", dtype="bfloat16", kv_cache_memory_bytes=2**30)
    report = verify(config, Settings(exit_threshold=MIXED_EXITS.get(family)))
    assert_passed(report)
    assert report.skipped.keys() == SKIPPED.get(family, ONE_LOOP)
    assert_exact(report)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [{}, {"kv_cache_dtype": "int8"}, {"quantization": "int8"}], ids=str)
def test_the_demo_is_exact_on_a_gpu(formats):
    report = verify(EngineConfig(model="demo", device="cuda", dtype="bfloat16", **formats))
    assert_complete(report, skipped=set())
    assert_exact(report)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernels", "formats"), [("portable", {}), ("portable-pdl", {"kv_cache_dtype": "int8", "quantization": "int8"})]
)
def test_the_portable_kernels_are_exact(tmp_path, choose_kernels, kernels, formats):
    if kernels == "portable-pdl" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("this card has no programmatic dependent launch")
    choose_kernels(kernels)
    (tmp_path / "config.json").write_text(json.dumps(OURO_SMALL | {"num_hidden_layers": 2}))
    write_tokenizer(tmp_path, OURO_SMALL["vocab_size"])
    report = verify(EngineConfig(model=tmp_path, load_format="dummy", device="cuda", dtype="bfloat16", **formats))
    assert report.details["kernels"] == kernels.replace("-pdl", " with PDL")
    assert_complete(report, skipped=set())
    assert_exact(report)


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("formats", [{}, {"kv_cache_dtype": "int8", "quantization": "int8"}], ids=["16 bits", "int8"])
def test_ouros_shape_is_exact_on_a_gpu(tmp_path, formats):
    (tmp_path / "config.json").write_text(json.dumps(OURO_1_4B))
    write_tokenizer(tmp_path, OURO_1_4B["vocab_size"])
    report = verify(EngineConfig(model=tmp_path, load_format="dummy", device="cuda", dtype="bfloat16", **formats))
    assert_complete(report, skipped=set())
    assert_exact(report)
