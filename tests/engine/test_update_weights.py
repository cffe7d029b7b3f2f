import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, EngineStateError, SamplingParams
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


@pytest.mark.parametrize("steps", [1, 6])
def test_records_built_on_old_weights_are_never_shared(make_llm, model, device, tensors, fresh, steps):
    engine = make_llm(model, device, max_num_batched_tokens=5 if steps == 1 else 96).engine
    engine.add_request("old", PROMPT, PARAMS)
    for _ in range(steps):
        engine.step()
    engine.update_weights(tensors)
    switched = engine._requests["old"].samples[0].generated
    engine.add_request("new", PROMPT, PARAMS)
    results = finish(engine)
    assert results["new"].num_cached_tokens == 0
    assert_same(results["new"], fresh, device)
    spans = [{"version": 0, "start": 0, "end": switched}] * (switched > 0) + [
        {"version": 1, "start": switched, "end": 12}
    ]
    assert results["old"].outputs[0].weight_versions == spans
    assert (switched > 0) == (steps > 1)


@pytest.mark.parametrize("mode", ["persist", "offload", "recompute"])
def test_requests_in_flight_keep_old_kv_until_it_is_recomputed(llm, tensors, mode):
    params = SamplingParams(max_tokens=12, ignore_eos=True, seed=1, exit_threshold=1.0)
    llm.engine.add_request("a", PROMPT, params)
    while not llm.engine.step():
        pass
    llm.engine.suspend(mode)
    llm.engine.update_weights(tensors)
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
