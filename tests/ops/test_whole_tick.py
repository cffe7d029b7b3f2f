"""The kernels as a whole: interpreted inside the engine, and compiled for cards that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loopserve import SamplingParams
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu
from tests.driving import assert_same
from tests.ops.twins import ON_GPU, kernels


@pytest.mark.skipif(ON_GPU, reason="the engine's GPU tests run the kernels for real")
def test_the_engine_runs_on_interpreted_kernels(make_llm):
    card = SimulatedGpu()
    card.ops = kernels
    prompts = [[5, 6, 7], [5, 6, 9, 4]]
    params = [
        SamplingParams(max_tokens=3, exit_threshold=0.3, seed=1, top_k=9),
        SamplingParams(max_tokens=2, temperature=0, exit_trace=[4, 2]),
    ]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 5, "enforce_eager": True}
    outputs = make_llm(OURO_RANDOM, card, **options).generate(prompts, params)
    for output, wanted in zip(outputs, make_llm(OURO_RANDOM).generate(prompts, params), strict=True):
        assert_same(output, wanted)


@pytest.mark.parametrize(
    ("capability", "dtype", "limit"), [(90, "bfloat16", 227), (89, "float16", 99), (80, "float32", 163)]
)
def test_ouros_kernels_compile_and_fit(capability, dtype, limit):
    command = [sys.executable, "-m", "tests.ops.compile_for_card", str(capability), dtype, "1", "128", "2304"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = json.loads(done.stdout)
    assert {"_matmul", "_decode", "_prompt", "_sample"} <= {name for name, _ in compiled}
    assert [(name, shared) for name, shared in compiled if shared > limit * 1024] == []
