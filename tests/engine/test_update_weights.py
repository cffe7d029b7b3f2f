import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, ConfigError, EngineStateError, SamplingParams
from tests.checkpoints import write_tiny_llama
from tests.driving import assert_same, finish
from tests.families import FAMILIES

PROMPT = "how many loops?!"  # no sum, so that the demo is unsure and its log-probabilities show any change
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, seed=1)
NORM = "model.norm.weight"


@pytest.fixture(params=["ouro", "llama"])
def family(request):
    return request.param


@pytest.fixture
def trained(model, tmp_path):
    """The model with every tensor changed."""
    folder, generator = shutil.copytree(model, tmp_path / "trained"), torch.Generator().manual_seed(0)
    tensors = {name: tensor.float() for name, tensor in load_file(model / "model.safetensors").items()}
    changed = {name: tensor + 0.02 * torch.randn(tensor.shape, generator=generator) for name, tensor in tensors.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


@pytest.fixture
def tensors(trained):
    return load_file(trained / "model.safetensors")


@pytest.fixture
def llm(make_llm, model, device):
    return make_llm(model, device)


@pytest.fixture
def fresh(make_llm, trained, device):
    return make_llm(trained, device).generate(PROMPT, PARAMS)[0]


def one_buffer(tensors, device):
    """As a trainer streams them: each through the same buffer, which is overwritten at once."""
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()), device=device)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("family", "form"),
    [*product(["ouro", "llama"], ["folder", "parameters"]), *product(FAMILIES, ["stream"])],
)
def test_new_requests_equal_a_fresh_engines(llm, trained, tensors, fresh, device, family, form):
    old = llm.generate(PROMPT, PARAMS)[0]
    before, addresses = llm.engine.stats(), [region.data.data_ptr() for region in llm.engine.worker.regions]
    sources = {
        "folder": trained,
        "parameters": {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()},
        "stream": one_buffer(tensors, llm.engine.device),
    }
    llm.engine.update_weights(sources[form])
    stats = llm.engine.stats()
    assert (before.records_cached > 0, stats.records_cached, stats.weight_version) == (family != "granite", 0, 1)
    assert addresses == [region.data.data_ptr() for region in llm.engine.worker.regions]

    new = llm.generate(PROMPT, PARAMS)[0]
    assert_same(new, fresh, device)
    assert new.outputs[0].token_logprobs != pytest.approx(old.outputs[0].token_logprobs, abs=1e-3)
    assert new.outputs[0].weight_versions == [{"version": 1, "start": 0, "end": 12}]
    assert llm.engine.stats().graph_captures == before.graph_captures


@pytest.mark.parametrize("keep_kv", [False, True])
@pytest.mark.parametrize("steps", [1, 6])
def test_records_built_on_old_weights_are_never_shared(make_llm, model, device, tensors, fresh, steps, keep_kv):
    engine = make_llm(model, device, max_num_batched_tokens=5 if steps == 1 else 96).engine
    engine.add_request("old", PROMPT, PARAMS)
    for _ in range(steps):
        engine.step()
    engine.update_weights(tensors, keep_kv)
    assert (engine.stats().slots_used, engine.stats().waiting) == (keep_kv, not keep_kv)
    switched = engine._requests["old"].samples[0].generated
    engine.add_request("new", PROMPT, PARAMS)
    results = finish(engine)
    assert (results["new"].num_cached_tokens == 0) == keep_kv  # or else it shares the rebuilt prompt
    assert_same(results["new"], fresh, device)
    spans = [{"version": 0, "start": 0, "end": switched}] * (switched > 0) + [
        {"version": 1, "start": switched, "end": 12}
    ]
    assert results["old"].outputs[0].weight_versions == spans
    assert (switched > 0) == (steps > 1)


@pytest.mark.parametrize(
    ("family", "mode", "steps"),
    [
        *product(FAMILIES, [None], [11]),
        *product(["ouro", "huginn", "granite"], [None], [2]),
        *product(["ouro"], ["persist", "offload", "recompute"], [11]),
    ],
)
def test_an_open_request_goes_on_as_a_fresh_engine_carries_it_on(make_llm, llm, trained, tensors, device, mode, steps):
    engine, params = llm.engine, replace(PARAMS, max_tokens=20)
    engine.add_request("a", PROMPT, params)
    for _ in range(steps):
        engine.step()
    if mode is not None:
        engine.suspend(mode)
    engine.update_weights(tensors)
    stats = engine.stats()
    assert (stats.slots_used, stats.waiting, stats.records_free) == (0, 1, stats.records_total)
    engine.resume()
    (sample,) = finish(engine)["a"].outputs

    old = sample.weight_versions[-1]["start"]
    so_far = {
        "prompt_token_ids": list(PROMPT.encode()) + sample.token_ids[:old],
        "prompt_exit_depths": [0] * len(PROMPT) + sample.exit_depths[:old],
    }
    (rest,) = make_llm(trained, device).generate(so_far, replace(params, max_tokens=20 - old))[0].outputs
    assert (sample.token_ids[old:], sample.exit_depths[old:]) == (rest.token_ids, rest.exit_depths)
    assert sample.token_logprobs[old:] == pytest.approx(rest.token_logprobs, rel=0, abs=0 if device == "cuda" else 1e-4)
    assert engine.stats().graph_captures == stats.graph_captures


def test_an_update_in_the_middle_of_scoring_keeps_the_versions_in_order(make_llm, model, device, tensors):
    engine = make_llm(model, device, max_num_batched_tokens=4).engine
    trace = [engine.num_loops, 1] * 12
    engine.add_request("a", {"prompt": "1+", "completion": [50] * 24}, SamplingParams(exit_trace=trace))
    while not engine.step():
        pass
    engine.update_weights(tensors)
    assert [span["version"] for span in finish(engine)["a"].outputs[0].weight_versions] == [0, 1]


def test_a_refused_update_costs_an_open_request_nothing(llm, tensors):
    llm.engine.add_request("a", PROMPT, PARAMS)
    llm.engine.step()
    with pytest.raises(CheckpointError, match="has shape"):
        llm.engine.update_weights(tensors | {NORM: torch.ones(3)})
    with pytest.raises(ConfigError, match="keep_kv"):
        llm.engine.update_weights(tensors, keep_kv="no")
    assert (llm.engine.stats().slots_used, llm.engine.stats().weight_version) == (1, 0)


@pytest.mark.parametrize("mode", ["persist", "offload", "recompute"])
def test_keep_kv_keeps_old_kv_until_it_is_recomputed(llm, tensors, mode):
    params = SamplingParams(max_tokens=12, ignore_eos=True, seed=1, exit_threshold=1.0)
    llm.engine.add_request("a", PROMPT, params)
    while not llm.engine.step():
        pass
    llm.engine.suspend(mode)
    llm.engine.update_weights(tensors, keep_kv=True)
    llm.engine.resume()
    (sample,) = finish(llm.engine)["a"].outputs
    start = sample.weight_versions[1]["start"]
    scored = llm.generate(list(PROMPT.encode()) + sample.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0))[0]
    on_new = [next(iter(entries.values())).logprob for entries in scored.prompt_logprobs[len(PROMPT) :]]
    assert (sample.token_logprobs[start:] == pytest.approx(on_new[start:], abs=1e-4)) == (mode == "recompute")


def test_a_wrong_update_leaves_the_old_weights(llm, tensors, tmp_path, device):
    old = llm.generate(PROMPT, PARAMS)[0]
    save_file(tensors | {NORM: torch.ones(3)}, tmp_path / "model.safetensors")
    for source, cause in (
        (tensors | {"model.extra": torch.ones(1)}, "'model.extra' is no part"),
        ([*tensors.items(), (NORM, torch.ones(3))], r"has shape \[3\]"),
        (tensors | {NORM: tensors[NORM].int()}, "integer"),
        (tensors | {NORM: tensors[NORM].to("meta")}, "meta"),
        (tensors | {NORM: [1.0]}, "a name and a tensor"),
        (iter([("wrong", torch.ones(1)), *tensors.items()]), "no part"),
        (tmp_path, r"has shape \[3\]"),
        (tmp_path / "absent", "not a folder"),
        ({}, "no weights"),
        (None, "must be"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            llm.engine.update_weights(source)
    assert llm.engine.stats().weight_version == 0
    again = llm.generate(PROMPT, PARAMS)[0]
    assert again.num_cached_tokens > 0
    assert_same(again, old, device)


def test_a_stream_that_breaks_off_stops_generation_until_it_is_completed(llm, tensors, fresh, device):
    llm.generate(PROMPT, PARAMS)
    pairs = list(tensors.items())
    with pytest.raises(CheckpointError, match="no part"):
        llm.engine.update_weights(iter([*pairs[:5], ("wrong", torch.ones(1))]))
    llm.engine.update_weights(pairs[5:-1])
    with pytest.raises(EngineStateError, match=f"incomplete.*{pairs[-1][0]}"):
        llm.generate(PROMPT, PARAMS)
    llm.engine.update_weights(pairs[-1:])
    assert_same(llm.generate(PROMPT, PARAMS)[0], fresh, device)


@pytest.mark.parametrize("early", [True, False], ids=["before the KV", "after the KV"])
def test_discarded_weights_must_all_be_written(llm, tensors, fresh, device, early):
    engine = llm.engine
    engine.suspend("recompute", weights="discard", keep_graphs=False)
    engine.add_request("a", PROMPT, PARAMS)
    if not early:
        engine.resume()
    engine.update_weights({name: tensor for name, tensor in tensors.items() if name != NORM})
    assert engine.worker.regions.kv.resident != early
    engine.resume()
    with pytest.raises(EngineStateError, match=f"incomplete.*{NORM}"):
        engine.step()
    engine.update_weights({NORM: tensors[NORM]})
    assert_same(finish(engine)["a"], fresh, device)


def test_a_tied_head_is_the_embedding(make_llm, tmp_path):
    first, second = (write_tiny_llama(tmp_path / str(seed), seed, tie_word_embeddings=True) for seed in (0, 1))
    llm, tensors = make_llm(first), load_file(second / "model.safetensors")
    llm.engine.update_weights(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert_same(llm.generate(PROMPT, PARAMS)[0], make_llm(second).generate(PROMPT, PARAMS)[0])


@pytest.mark.parametrize("form", [dict, lambda pairs: iter(pairs[::-1])])
def test_a_head_that_differs_from_its_tied_embedding_is_refused(make_llm, tmp_path, form):
    engine = make_llm(write_tiny_llama(tmp_path, tie_word_embeddings=True)).engine
    embedding = engine.worker.spec.embedding.clone()
    with pytest.raises(CheckpointError, match="differs from the tensor that it is tied to"):
        engine.update_weights(form([("model.embed_tokens.weight", embedding), ("lm_head.weight", embedding * 1.1)]))
