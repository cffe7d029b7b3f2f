"""The kernels as a whole: interpreted inside the engine, and compiled for cards that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loopserve import SamplingParams
from loopserve.ops.state import Bucket
from loopserve.ops.tiles import NO_SPLIT, GpuInfo
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu
from tests.driving import assert_same
from tests.ops.twins import ON_GPU, kernels

decode = kernels.attention.decode
build = decode.build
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
    ("shape", "capability", "dtype", "limit", "rows"),
    [
        ("ouro-1.4b", 90, "bfloat16", 227, "1 128 2304"),
        ("ouro-1.4b", 90, "bfloat16,int8", 227, "1 2304"),
        ("ouro-1.4b", 89, "bfloat16,int8", 99, "1 2304"),
        ("ouro-1.4b", 100, "bfloat16", 227, "32"),
        ("ouro-1.4b", 89, "float16", 99, "1 128 2304"),
        ("ouro-1.4b", 80, "float32", 163, "1 128 2304"),
        ("huginn-0125", 90, "bfloat16", 227, "32"),
        ("dory-4b", 90, "bfloat16", 227, "32"),
        ("qwen3-1.7b", 90, "bfloat16", 227, "32"),
        ("granite-4.0-h-350m", 90, "bfloat16", 227, "32"),
    ],
)
def test_the_kernels_compile_and_fit(compile_for_card, shape, capability, dtype, limit, rows):
    compiled = compile_for_card(shape, capability, dtype, rows)
    in_cuda = capability == 90 and build.available()
    assert in_cuda or capability != 90 or not os.environ.get("CI"), "NVRTC is missing"
    memory_bound = {"gemm.cu", "decode.cu"} if in_cuda else {"_gemm_kernel", "_decode"}
    prompt = "prompt.cu" if in_cuda and "int8" not in dtype and shape != "huginn-0125" else "_prompt"
    assert {*memory_bound, prompt, "_sample"} <= {name for name, _ in compiled}
    assert [(name, shared) for name, shared in compiled if shared > limit * 1024] == []
    assert min(shared for name, shared in compiled if name in memory_bound) > 0
    if in_cuda and prompt == "_prompt":  # or prompt attention would wait for decode attention to end
        most = dict(sorted(compiled))
        assert most["_prompt"] + most["decode.cu"] + 2 * 1024 <= 228 * 1024


@pytest.mark.skipif(not build.available(), reason="needs NVRTC")
@pytest.mark.parametrize(("head", "heads", "rows"), [(128, 16, 64), (128, 16, 1), (96, 55, 64)])
@pytest.mark.parametrize("int8", [False, True])
def test_decode_attention_copies_to_no_address_in_a_uniform_register(tmp_path, head, heads, rows, int8):
    """With a cache hint, such a copy compiles without a warning and is an illegal instruction on the card."""
    card = GpuInfo(132, 227 * 1024, True, True)
    kernel = decode._kernel(torch.bfloat16, int8, head, heads, heads, 98304, 32, 0.1, Bucket(rows, prompts=False), card)
    (tmp_path / "decode.cubin").write_bytes(build.binary(kernel.source))
    code = subprocess.run([nvidia.nvdisasm.path, tmp_path / "decode.cubin"], capture_output=True, text=True).stdout
    targets = re.findall(r"LDGSTS\.\S* \[(.*?)\]", code)
    assert targets and [target for target in targets if "UR" in target] == []


@pytest.mark.skipif(not build.available(), reason="needs NVRTC")
@pytest.mark.parametrize("rows", [1, 256])
def test_an_int8_gemm_frees_no_stage_while_it_still_loads_from_it(tmp_path, rows):
    """An arrival on a barrier does not wait for earlier loads from shared memory. A WGMMA that uses them does."""
    card = GpuInfo(132, 227 * 1024, True, True)
    plain = "SWIGLU", "ADDS", "HEAD", "RECORD", "GATE", "BIASED", "GAINS", "PREFETCHES"
    sizes = dict.fromkeys(plain, 0) | {"OUT": 2048, "PIECE_BYTES": 16, "PIECE_STRIDE": 16}
    kernel, _ = kernels.gemm.cuda_gemm._kernel(rows, 2048, 2048, torch.bfloat16, True, NO_SPLIT, card, **sizes)
    (tmp_path / "gemm.cubin").write_bytes(build.binary(kernel.source))
    code = subprocess.run([nvidia.nvdisasm.path, tmp_path / "gemm.cubin"], capture_output=True, text=True).stdout
    steps = " ".join(re.findall(r"LDSM|HGMMA|SYNCS\.ARRIVE", code))
    assert "LDSM HGMMA" in steps and "LDSM SYNCS.ARRIVE" not in steps
