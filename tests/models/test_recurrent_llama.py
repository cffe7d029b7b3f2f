"""The example plug-in, against transformers' Llama layers."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, SamplingParams
from loopserve.config import EngineConfig
from loopserve.ops.reference.stages import first_states
from loopserve.training import TrainableModel
from loopserve.verify import Settings, verify
from tests.checkpoints import DEMO, edit_config, edit_tensors
from tests.driving import assert_same, finish
from tests.families import SIZES, announce
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as, saved_by_transformers
from tests.training.rollouts import assert_scores, columns
from tests.verify.conftest import SHORT_CONTEXT, shrink_waves

EXAMPLE = Path(__file__).parents[2] / "examples" / "recurrent_llama"
STAGES = {"prelude": [0], "core_block": [1, 2], "coda": [3]}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LOOPS, SPREAD = 3, 0.2


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Without pip, which `test_install.py` runs."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    announce(tmp_path, project["entry-points"]["loopserve.models"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)


def retrofit(folder, kv_heads=2, scaling=None):
    """Writes a random Llama as the makers' converter would, and returns its forward pass."""
    sizes, rope = SIZES | {"num_hidden_layers": 4, "num_key_value_heads": kv_heads}, {"rope_theta": 500.0}
    llama = saved_by_transformers(folder, "llama", **sizes, rms_norm_eps=1e-5, rope_parameters=rope | (scaling or {}))
    adapter, inner = torch.randn(96, 192) * 192**-0.5, llama.model
    tensors = {"wte": inner.embed_tokens.weight, "ln_f": inner.norm.weight, "adapter": adapter}
    for stage, indices in STAGES.items():
        for place, layer in enumerate(inner.layers[index] for index in indices):
            attention, mlp = layer.self_attn, layer.mlp
            for name, parts in {
                "attn.Wqkv": (attention.q_proj, attention.k_proj, attention.v_proj),
                "attn.proj": (attention.o_proj,),
                "mlp.fc": (mlp.gate_proj, mlp.up_proj),
                "mlp.proj": (mlp.down_proj,),
                "norm_1": (layer.input_layernorm,),
                "norm_2": (layer.post_attention_layernorm,),
            }.items():
                tensors[f"{stage}.{place}.{name}"] = torch.cat([part.weight for part in parts])
    tensors = {f"transformer.{name}.weight": each for name, each in tensors.items()}
    save_file(tensors | {"lm_head.weight": llama.lm_head.weight}, folder / "model.safetensors")
    config = {f"n_layers_in_{stage.replace('core', 'recurrent')}": len(own) for stage, own in STAGES.items()}
    config |= {"model_type": "huginn_raven", "n_embd": 96, "n_heads": 4, "mean_recurrence": LOOPS, "norm_eps": 1e-5}
    config |= {"qk_bias": False, "tie_embeddings": False, "init_values": {"std": SPREAD, "embed_scale": 1.0}}
    config |= {"rope_base": 500000.0, "rope_scaling": scaling, "block_size": 64}
    (folder / "config.json").write_text(json.dumps(sizes | rope | config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)

    def forward(ids):
        positions = torch.arange(ids.shape[1])

        def run(stage, x):
            for index in STAGES[stage]:
                x = inner.layers[index](x, position_embeddings=inner.rotary_emb(x, positions[None]))
            return x

        injected, state = run("prelude", inner.embed_tokens(ids)), first_states(0, positions.int(), 96, SPREAD)[None]
        for _ in range(LOOPS):
            state = run("core_block", torch.cat([state, injected], 2) @ adapter.T)
        return llama.lm_head(inner.norm(run("coda", state)))

    return forward


@pytest.fixture
def folder(tmp_path):
    retrofit(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("kv_heads", "scaling"), [(2, LLAMA_3), (4, None), (1, YARN)], ids=["3.2", "no GQA", "YaRN"])
def test_it_is_llamas_layers_in_huginns_stages(make_llm, device, tmp_path, kv_heads, scaling):
    """The longest prompt takes four chunks. Without grouped queries, only the tensors tell it from Huginn."""
    forward = retrofit(tmp_path, kv_heads, scaling)
    assert_greedy_as(forward, make_llm(tmp_path, device).generate(PROMPTS, GREEDY), LOOPS)


def test_it_keeps_one_result(make_llm, folder, monkeypatch):
    shrink_waves(monkeypatch)
    arms, short = ("gate", "chunk-7", "preemption"), {"max_position_embeddings": SHORT_CONTEXT}
    report = verify(
        EngineConfig(model=folder, kv_cache_memory_bytes=2**27, hf_overrides=short),
        Settings(arms=arms, max_tokens=8, exit_threshold=0.9),
        make_engine=lambda config: make_llm(**vars(config) | {"device": "simulated"}).engine,
    )
    assert report.passed and len(report.arms) == len(arms) and len(report.depths) > 1


@pytest.mark.parametrize("formats", [{}, {"kv_cache_dtype": "int8", "quantization": "int8"}], ids=["plain", "int8"])
def test_it_carries_on_after_each_kind_of_suspend(make_llm, device, folder, formats):
    llm = make_llm(folder, device, async_scheduling=False, speculate=False, **formats)
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, exit_threshold=0.9)
    (wanted,), engine = llm.generate("hello", params), llm.engine
    engine.add_request("a", "hello", params)
    for mode in ("offload", "persist", "recompute"):
        for _ in range(7):
            engine.step()
        assert engine.stats().slots_used == 1
        engine.suspend(mode, weights="offload")
        engine.resume()
    assert_same(finish(engine)["a"], wanted, device)


def test_int8_weights_stay_close(make_llm, folder):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    plain, small = (make_llm(folder, quantization=own).generate("hello there", params)[0] for own in (None, "int8"))
    for token, own, other in list(zip(b"hello there", plain.prompt_logprobs, small.prompt_logprobs, strict=True))[1:]:
        assert 0 < abs(own[token].logprob - other[token].logprob) < 0.3


def test_it_is_trained_sent_to_the_engine_and_saved_as_its_makers_would(make_llm, folder):
    llm, trained = make_llm(folder), TrainableModel.from_pretrained(folder)
    params = SamplingParams(seed=0, n=2, max_tokens=6, ignore_eos=True, exit_trace=[3, 1, 2, 3])
    *rollouts, before = columns(llm.generate("hello", params))
    (-trained(*rollouts).logprobs.sum()).backward()

    name = "transformer.core_block.0.attn.Wqkv.weight"
    weight, step = trained.get_parameter(name), 1e-3 * torch.randn(192, 96)
    ends = []
    with torch.no_grad():  # the gradient reaches the rows in the checkpoint's order
        for steps in (1, -2):
            weight += steps * step
            ends.append(-trained(*rollouts).logprobs.sum())
    assert float(ends[0] - ends[1]) / 2 == pytest.approx(float((weight.grad * step).sum()), rel=0.05)

    llm.engine.update_weights(trained)
    *rollouts, wanted = columns(outputs := llm.generate("hello", params))
    assert wanted != before
    assert_scores(trained(*rollouts), wanted)
    trained.save_pretrained(saved := folder / "saved")
    assert json.loads((saved / "config.json").read_text())["model_type"] == "huginn_raven"
    assert torch.equal(load_file(saved / "model.safetensors")[name], weight)
    assert_same(make_llm(saved).generate("hello", params)[0], outputs[0])


def test_huginn_stays_huginn(make_llm, checkpoints):
    assert type(make_llm(checkpoints("huginn")).engine.worker.model).__name__ == "Huginn"


@pytest.mark.parametrize(("part", "cause"), [("attn.q_norm", "Recurrent-OLMo"), ("norm_3", "as Huginn does")])
def test_other_layers_are_refused(make_llm, folder, part, cause):
    edit_tensors(folder, lambda old: old | {f"transformer.coda.0.{part}.weight": torch.ones(96)})
    with pytest.raises(CheckpointError, match=f"plug-in huginn_raven.llama refuses it: .*{cause}"):
        make_llm(folder)
    edit_config(folder, qk_bias=True)
    with pytest.raises(CheckpointError, match="qk_bias"):
        make_llm(folder)
