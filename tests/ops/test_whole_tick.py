"""The kernels as a whole: interpreted inside the engine, and compiled for cards that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch

from loopserve import SamplingParams
from loopserve.ops.cuda.build import Waits
from loopserve.ops.packed import INT8, MXFP8, NVFP4
from loopserve.ops.tiles import NO_SPLIT, for_branch
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu
from tests.driving import assert_same
from tests.ops.cards import CARDS
from tests.ops.twins import ON_GPU, PACKED, kernels

decode = kernels.attention.decode
build, cuda_gemm = decode.build, kernels.gemm.cuda_gemm
gemm_portable, Problem = cuda_gemm.gemm_portable, cuda_gemm.Problem
nvidia = pytest.importorskip("triton").knobs.nvidia


@pytest.mark.skipif(ON_GPU, reason="the engine's GPU tests run the kernels for real")
@pytest.mark.parametrize("family", ["ouro", "huginn", "granite"])
def test_the_engine_runs_on_interpreted_kernels(make_llm, family, model):
    card, model = SimulatedGpu(), OURO_RANDOM if family == "ouro" else model
    card.ops = kernels
    prompts = [[5, 6, 7], [5, 6, 9, 4]]
    loops = 2 if family == "huginn" else None  # it runs three stages in each tick
    params = [
        SamplingParams(max_tokens=3, exit_threshold=0.3, seed=1, top_k=9, loop_logprobs=1, max_loops=loops),
        SamplingParams(max_tokens=2, temperature=0, exit_trace=[loops or 4, 1], max_loops=loops),
    ]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 5, "enforce_eager": True}
    outputs = make_llm(model, card, **options).generate(prompts, params)
    for output, wanted in zip(outputs, make_llm(model).generate(prompts, params), strict=True):
        assert_same(output, wanted)


@pytest.mark.skipif(ON_GPU, reason="the engine's GPU tests run the kernels for real")
def test_interpreted_kernels_rebuild_a_turn_between_prompt_rows(make_llm):
    """The prompt rows have a gap, and the last token starts as a decode row."""
    card = SimulatedGpu()
    card.ops = kernels
    prompt = {"prompt_token_ids": [5, 6, 7, 8, 9, 4], "prompt_exit_depths": [0, 1, 1, 0, 1, 1]}
    params = SamplingParams(max_tokens=1, temperature=0, max_loops=1, prompt_logprobs=0)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 5, "enforce_eager": True, "async_scheduling": False}
    (output,) = make_llm(OURO_RANDOM, card, **options).generate(prompt, params)
    assert_same(output, make_llm(OURO_RANDOM).generate(prompt, params)[0])


@pytest.fixture(scope="module")
def compile_for_card():
    """One process imports PyTorch and Triton, without the interpreter, and forks for each card."""
    command = [sys.executable, "-m", "tests.ops.compile_for_card"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(command, env=os.environ | {"TRITON_INTERPRET": "0"}, **options) as process:

        def run(*arguments):
            print(*arguments, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"][-4000:]
            return answer["kernels"]

        yield run


@pytest.mark.parametrize(
    ("shape", "capability", "dtype", "rows"),
    [
        ("ouro-1.4b", 90, "bfloat16", "1 128 2304"),
        ("ouro-1.4b", 90, "bfloat16,int8", "1 2304"),
        ("ouro-1.4b", 89, "bfloat16,int8", "1 2304"),
        ("ouro-1.4b", 121, "float16", "1 128 2304"),
        ("ouro-1.4b", 80, "float32", "1 2304"),
        ("huginn-0125", 90, "bfloat16", "32"),
        ("dory-4b", 90, "bfloat16", "32"),
        ("dory-4b", 86, "float32", "32"),
        ("qwen3-1.7b", 100, "bfloat16", "32"),
        ("granite-4.0-h-350m", 120, "bfloat16", "32"),
    ],
)
def test_the_kernels_compile_and_fit(compile_for_card, shape, capability, dtype, rows):
    compiled = compile_for_card(shape, capability, dtype, rows)
    assert build.available(capability) or not os.environ.get("CI"), "NVRTC is missing"
    in_cuda = build.available(capability) and dtype != "float32"
    memory_bound = {"gemm.cu", "decode.cu"} if in_cuda else {"_gemm_kernel", "_decode"}
    prompt = "prompt.cu" if in_cuda and capability == 90 else "_prompt"
    assert {*memory_bound, prompt, "_sample"} <= {name for name, _ in compiled}
    assert [(name, shared) for name, shared in compiled if shared > CARDS[capability].shared_bytes] == []
    assert min(shared for name, shared in compiled if name in memory_bound) > 0


def test_inklings_kernels_compile_and_fit(compile_for_card):
    compiled = compile_for_card("inkling-2-mini", 120, "bfloat16", "1")
    assert {"_mix_sums", "_project_up", "_narrow_gemm", "_prompt"} <= {name for name, _ in compiled}
    assert [(name, shared) for name, shared in compiled if shared > CARDS[120].shared_bytes] == []


def gemm_for(card, rows, packed, dtype=torch.bfloat16):
    nothing = cuda_gemm.Upcoming(torch.empty(0, 16), 0).sizes()
    return cuda_gemm._kernel(Problem(rows, 2048, 2048, dtype, packed, NO_SPLIT), card, nothing, SWIGLU=0)[0]


@pytest.mark.skipif(not build.available(), reason="needs NVRTC")
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120, 121])
def test_each_packed_format_compiles_for_each_card(capability):
    for packed, dtype in zip(PACKED.values(), [torch.bfloat16, torch.float16] * 2, strict=True):
        kernel = gemm_for(CARDS[capability], 8, packed, dtype)
        assert build.binary(kernel.source).startswith(b"\x7fELF")
        assert kernel.shared_bytes <= CARDS[capability].shared_bytes


@pytest.mark.parametrize("seed", range(3))
def test_a_portable_gemms_tiles_fit_the_card_and_keep_to_their_spans(seed):
    random = Random(seed)
    for _ in range(40):
        card, rows = CARDS[random.choice([80, 86, 120, 121])], random.choice([1, 2, 24, 96, 256, 384, 2304, 8192])
        n, k = random.randrange(8, random.choice([8192, 200_000]), 8), random.randrange(8, 20_000, 8)
        split = random.choice([NO_SPLIT, for_branch(rows, n, card)])
        problem = Problem(rows, n, k, torch.bfloat16, random.choice([None, INT8, *PACKED.values()]), split)
        plan = gemm_portable.plan(problem, card)
        assert plan.shared_bytes <= card.shared_bytes and plan.constants["STAGES"] >= 3
        assert 0 < plan.blocks <= card.multiprocessors and plan.threads <= 1024
        span, spans = plan.constants["SPAN"], split.parallel * split.serial
        assert span % (64 * plan.constants["ATOMS"]) == 0 and spans * span >= k
        assert spans == 1 or span == split.span(k)


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_the_gemm_of_experts_has_the_work_lists_height_and_fits_the_card(capability):
    card, random = CARDS[capability], Random(capability)
    for _ in range(40):
        n, k = random.randrange(16, 8192, 16), random.randrange(8, 8192, 8)
        height, groups = random.choice([8, 16, 32, 64]), random.choice([1, 8, 16, 150, 2000])
        problem = Problem(height, n, k, torch.bfloat16, random.choice([None, INT8, *PACKED.values()]), NO_SPLIT, groups)
        plan = cuda_gemm._plan(problem, card, swiglu=random.random() < 0.5)
        assert plan.constants["BM"] == height and plan.constants["STAGES"] >= 3
        assert plan.shared_bytes <= card.shared_bytes and plan.threads * plan.constants["REGISTERS"] <= 2**16


@pytest.mark.skipif(not build.available(), reason="needs NVRTC")
@pytest.mark.parametrize(("head", "heads", "rows", "extent"), [(128, 16, 64, 0), (128, 16, 1, 1024), (96, 55, 64, 0)])
@pytest.mark.parametrize("int8", [False, True])
def test_decode_attention_copies_to_no_address_in_a_uniform_register(tmp_path, head, heads, rows, extent, int8):
    """With a cache hint, such a copy compiles without a warning and is an illegal instruction on the card."""
    variant = {"PAGED": 0, "GATED": 0, "DRAFT_WIDTH": 1, "EXTENT": extent, "BIAS_PITCH": extent, "SINK_PITCH": 64}
    sizes = head, heads, heads, 98304, 32, 0.1, rows
    kernel = decode._kernel(
        torch.bfloat16, int8, *sizes, CARDS[90], Waits.BEFORE_EXIT if head == 96 else Waits.BEFORE_READS, **variant
    )
    (tmp_path / "decode.cubin").write_bytes(build.binary(kernel.source))
    code = subprocess.run([nvidia.nvdisasm.path, tmp_path / "decode.cubin"], capture_output=True, text=True).stdout
    targets = re.findall(r"LDGSTS\.\S* \[(.*?)\]", code)
    assert targets and [target for target in targets if "UR" in target] == []


@pytest.mark.skipif(not build.available(), reason="needs NVRTC")
@pytest.mark.parametrize(("rows", "packed"), [(1, INT8), (256, INT8), (64, NVFP4), (256, MXFP8)])
def test_a_packed_gemm_frees_no_stage_while_it_still_loads_from_it(tmp_path, rows, packed):
    """An arrival on a barrier does not wait for earlier loads from shared memory. A WGMMA that uses them does."""
    kernel = gemm_for(CARDS[90], rows, packed)
    (tmp_path / "gemm.cubin").write_bytes(build.binary(kernel.source))
    code = subprocess.run([nvidia.nvdisasm.path, tmp_path / "gemm.cubin"], capture_output=True, text=True).stdout
    steps = " ".join(re.findall(r"LDS(?=M|[.\w]* R\d)|HGMMA|SYNCS\.ARRIVE", code))
    assert "LDS HGMMA" in steps and "LDS SYNCS.ARRIVE" not in steps
